name: mean_add_max
