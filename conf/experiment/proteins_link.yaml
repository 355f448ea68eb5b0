# @package _global_
defaults:
  - override /dataset: proteins
  - override /model: gin

task: link
model:
  random_walk_steps: 8
lr: 0.003
schedule: cosine
epochs: 20
patience: null
