layer: gps
hidden: 64
layers: 3
norm: batch
residual: true
heads: 4
