# @package _global_
defaults:
  - override /dataset: nci1
  - override /model: gin
  - override /pool: add

model:
  layers: 5
  head_layers: 2
optimizer: adamw
lr: 0.003
weight_decay: 0.01
schedule: cosine
batch_size: 64
epochs: 60
patience: null
monitor: accuracy
