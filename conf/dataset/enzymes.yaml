name: ENZYMES
format: tu
