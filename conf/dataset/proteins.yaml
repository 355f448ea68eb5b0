name: PROTEINS
format: tu
