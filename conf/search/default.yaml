# What `graphtrain tune` searches for any model; search/LAYER.yaml adds to it or replaces keys.
# A list is a choice, and low and high bound a range.
lr: {low: 0.0003, high: 0.02, log: true}
weight_decay: [0.0, 0.00001, 0.0001, 0.001]
pool.name: [mean, add, max, mean_add_max]
model.hidden: [32, 64, 128]
model.layers: {low: 2, high: 5}
model.dropout: [0.0, 0.1, 0.3, 0.5]
model.head_layers: [1, 2]
