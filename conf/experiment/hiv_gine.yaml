# @package _global_
defaults:
  - override /dataset: hiv
  - override /model: gine
  - override /pool: mean_add_max

model:
  layers: 2
  dropout: 0.2
optimizer: adamw
lr: 0.005
weight_decay: 0.01
schedule: cosine
batch_size: 128
epochs: 25
patience: null
monitor: auroc
