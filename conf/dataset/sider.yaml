# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: sider
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/sider.csv.gz
label: all
on_invalid: skip
