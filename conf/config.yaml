# Every key, with its default, is listed in docs/configuration.md.
defaults:
  - _self_
  - dataset: digits
  - model: gcn
  - pool: mean
  - split: auto
  - experiment: null

batch_size: 32
epochs: 100
patience: 30
lr: 0.01
seed: 0
dataset:
  node_type: node_type
  edge_type: edge_type
