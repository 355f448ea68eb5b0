name: MUTAG
format: tu
