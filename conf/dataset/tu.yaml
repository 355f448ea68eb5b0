# Any TUDataset set: dataset=tu dataset.name=NAME
format: tu
