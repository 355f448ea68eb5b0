# @package _global_
# For small graphs of papers and their keywords. Name the tables with dataset.path.
defaults:
  - override /model: hetero
  - override /pool: add

model:
  layers: 1
  norm: none
  dropout: 0.5
lr: 0.003
epochs: 15
patience: 5
