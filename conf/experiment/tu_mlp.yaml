# @package _global_
# One setting for all the TU sets of Errica et al. (2020); pick the set with dataset=NAME.
defaults:
  - override /model: mlp
  - override /pool: add

features:
  continuous: false
model:
  hidden: 128
  layers: 1
  head_layers: 3
optimizer: adamw
lr: 0.003
weight_decay: 0.01
schedule: cosine
batch_size: 64
epochs: 150
patience: null
