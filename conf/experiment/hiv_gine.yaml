# @package _global_
defaults:
  - override /dataset: hiv
  - override /model: gine
  - override /pool: mean

model:
  layers: 3
  dropout: 0.2
optimizer: adamw
lr: 0.002
weight_decay: 0.01
schedule: cosine
batch_size: 128
epochs: 30
patience: null
monitor: auroc
