# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: clintox
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/clintox.csv.gz
label: [FDA_APPROVED, CT_TOX]
on_invalid: skip
