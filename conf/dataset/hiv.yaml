# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: HIV
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/HIV.csv
label: HIV_active
on_invalid: skip
