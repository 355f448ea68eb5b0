model.layers: {low: 1, high: 3}
