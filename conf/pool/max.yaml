name: max
