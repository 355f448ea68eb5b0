# MoleculeNet (Wu et al., 2018). RDKit rejects a few rows.
name: tox21
url: https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/tox21.csv.gz
label: [NR-AR, NR-AR-LBD, NR-AhR, NR-Aromatase, NR-ER, NR-ER-LBD, NR-PPAR-gamma,
  SR-ARE, SR-ATAD5, SR-HSE, SR-MMP, SR-p53]
on_invalid: skip
