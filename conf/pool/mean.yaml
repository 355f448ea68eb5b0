name: mean
