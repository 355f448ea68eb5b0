"""Reading back what finished runs wrote."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from graphtrain.data.dataset import Dataset
from graphtrain.data.splits import PARTS, Split
from graphtrain.files import read_json
from graphtrain.runs.folder import HISTORY, PREDICTIONS, SPLIT, RunFolder
from graphtrain.spreadsheet import read_csv
from graphtrain.statistics import Predicted, Sample


def saved_split(run: RunFolder, data: Dataset) -> Split:
    index, saved = {graph: i for i, graph in enumerate(data.ids)}, read_json(run / SPLIT)
    return Split(*(np.array([index[graph] for graph in saved[part]], dtype=np.int64) for part in PARTS))


def sample_of(data: Dataset, metric: str, splits: list[Split], folds: list[list[Predicted]]) -> Sample:
    ratio = float(np.mean([len(split.test) / len(split.train) for split in splits]))
    sample = Sample(data.task, metric, folds, ratio)
    # Folds that share one test file are repeats on it, and no evidence about other graphs.
    if all(np.array_equal(split.test, splits[0].test) for split in splits):
        return replace(sample, folds=[[predicted for fold in folds for predicted in fold]])
    return sample


@dataclass(frozen=True)
class Results:
    """A list of repeats for each fold."""

    splits: list[Split]
    predicted: list[list[Predicted]]
    histories: list[pl.DataFrame]

    @classmethod
    def of(cls, groups: list[list[RunFolder]], data: Dataset) -> Self:
        splits = [saved_split(group[0], data) for group in groups]
        predicted = [
            [_test_predictions(run, data, split) for run in group] for group, split in zip(groups, splits, strict=True)
        ]
        return cls(splits, predicted, [read_csv(run / HISTORY) for group in groups for run in group])


def _test_predictions(run: RunFolder, data: Dataset, split: Split) -> Predicted:
    rows = read_csv(run / PREDICTIONS, as_text=True).filter(pl.col("split") == "test")
    decided = data.task.targets(rows.select(pl.col("^prediction.*$")))
    return Predicted(rows.select(pl.col("^p_.*$").cast(pl.Float64)).to_numpy(), decided, data.targets[split.test])
