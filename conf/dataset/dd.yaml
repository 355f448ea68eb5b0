name: DD
format: tu
