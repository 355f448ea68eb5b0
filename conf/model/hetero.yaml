layer: hetero
hidden: 64
layers: 2
norm: layer
residual: true
dropout: 0.2
