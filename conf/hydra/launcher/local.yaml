# Jobs side by side on this machine, through joblib.
defaults:
  - joblib

n_jobs: 2
