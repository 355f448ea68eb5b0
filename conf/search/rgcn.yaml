model.num_bases: [null, 2, 4]
