layer: rgcn
hidden: 64
layers: 3
norm: batch
residual: true
num_bases: null
