method: holdout
