# The canonical network: GCNConv, ReLU, GCNConv, ReLU, pool, Linear.
layer: gcn
hidden: 64
layers: 2
dropout: 0.0
norm: none
residual: false
