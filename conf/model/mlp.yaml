# Ignores the edges: the structure-blind baseline.
layer: mlp
hidden: 64
layers: 2
head_layers: 2
