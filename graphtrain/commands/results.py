"""Reading back what finished runs wrote."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from graphtrain.commands.scoring import BASELINE
from graphtrain.data.dataset import Dataset
from graphtrain.data.splits import PARTS, Split
from graphtrain.files import read_json
from graphtrain.runs.folder import HISTORY, PREDICTIONS, SPLIT, RunFolder
from graphtrain.spreadsheet import read_csv
from graphtrain.statistics import Predicted, Sample
from graphtrain.tasks import Task


def saved_split(run: RunFolder, data: Dataset) -> Split:
    index, saved = {graph: i for i, graph in enumerate(data.ids)}, read_json(run / SPLIT)
    return Split(*(np.array([index[graph] for graph in saved[part]], dtype=np.int64) for part in PARTS))


def sample_of(data: Dataset, metric: str, results: "Results", folds: list[list[Predicted]]) -> Sample:
    splits = results.splits
    ratio = float(np.mean([len(split.test) / len(split.train) for split in splits]))
    sample = Sample(data.task, metric, folds, ratio, results.graphs[0] if data.task.of_pairs else None)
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
    # For each fold: its first repeat's test rows as written, and the graph of each.
    rows: list[pl.DataFrame]
    graphs: list[np.ndarray]

    @classmethod
    def of(cls, groups: list[list[RunFolder]], data: Dataset) -> Self:
        rows = [
            [read_csv(run / PREDICTIONS, as_text=True).filter(pl.col("split") == "test") for run in group]
            for group in groups
        ]
        splits = [saved_split(group[0], data) for group in groups]
        graphs = [split.test for split in splits]
        if data.task.of_pairs:
            graphs = [fold[0]["id"].replace_strict(data.ids, np.arange(len(data))).to_numpy() for fold in rows]
        return cls(
            splits,
            [[_predicted(data.task, written) for written in fold] for fold in rows],
            [read_csv(run / HISTORY) for group in groups for run in group],
            [fold[0] for fold in rows],
            graphs,
        )

    def common_neighbours(self) -> Iterator[Predicted]:
        """For each fold's pairs: a link wherever the two have a neighbour in common."""
        for rows, (predicted, *_) in zip(self.rows, self.predicted, strict=True):
            shared = rows[BASELINE].cast(pl.Int64).to_numpy()
            yield Predicted(_both_classes(shared / (1.0 + shared)), np.minimum(shared, 1), predicted.targets)


def _predicted(task: Task, rows: pl.DataFrame) -> Predicted:
    scores = rows.select(pl.col("^p_.*$").cast(pl.Float64)).to_numpy()
    decided, targets = (task.targets(rows.select(pl.col(f"^{name}.*$"))) for name in ("prediction", "label"))
    return Predicted(_both_classes(scores[:, 0]) if task.of_pairs else scores, decided, targets)


def _both_classes(positive: np.ndarray) -> np.ndarray:
    return np.stack([1 - positive, positive], axis=1)
