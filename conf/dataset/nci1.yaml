name: NCI1
format: tu
