# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: bace
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/bace.csv
label: Class
on_invalid: skip
