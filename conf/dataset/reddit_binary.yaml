name: REDDIT-BINARY
format: tu
