# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: BBBP
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/BBBP.csv
label: p_np
on_invalid: skip
