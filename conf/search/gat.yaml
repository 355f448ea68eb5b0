model.heads: [1, 4, 8]
