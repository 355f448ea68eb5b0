model.norm: [none, batch]
model.residual: [false, true]
