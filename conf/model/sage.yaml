layer: sage
hidden: 64
layers: 3
norm: batch
residual: true
