lr: {low: 0.0002, high: 0.005, log: true}
model.heads: [2, 4, 8]
model.random_walk_steps: [0, 8]
