"""Intervals and paired tests for scores on folds, or on the graphs of one test set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import stats

from graphtrain.tasks import MISSING, Task

RESAMPLES = 2000
# Resamples times graphs that are held at once.
_CELLS = 2_000_000


class Predicted(NamedTuple):
    """One model's answers for the test graphs of one split."""

    probabilities: np.ndarray
    decided: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Sample:
    """A model's scores: a list of repeats for each fold."""

    task: Task
    metric: str
    folds: list[list[Predicted]]
    # Test graphs over training graphs.
    test_ratio: float
    # For pairs of nodes: the graph of each in the first fold. Graphs are resampled whole.
    groups: np.ndarray | None = None

    def scores(self) -> np.ndarray:
        """One for each fold, or with one fold, one for each repeat."""
        table = np.array([[self._score(p, np.ones((1, len(p.targets))))[0] for p in fold] for fold in self.folds])
        return table[0] if len(table) == 1 else table.mean(axis=1)

    def _score(self, predicted: Predicted, counts: np.ndarray) -> np.ndarray:
        return weighted_score(self.task, self.metric, predicted, counts)

    def resampled(self, stream: int, resamples: int = RESAMPLES) -> np.ndarray:
        """Bootstrap scores. All samples draw the same graphs; `stream` settles the draw of repeats."""
        (repeats,) = self.folds
        size, graphs = len(repeats[0].targets), np.random.default_rng(0)
        unit_of = np.arange(size) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]
        units, table = unit_of.max() + 1, []
        for batch in np.array_split(np.arange(resamples), min(resamples, 1 + resamples * size // _CELLS)):
            counts = np.array(
                [np.bincount(graphs.integers(units, size=units), minlength=units) for _ in batch], dtype=np.float64
            )[:, unit_of]
            table.append(np.stack([self._score(predicted, counts) for predicted in repeats], axis=1))
        drawn = np.random.default_rng([1, stream]).integers(len(repeats), size=(resamples, len(repeats)))
        return np.take_along_axis(np.concatenate(table), drawn, axis=1).mean(axis=1)

    def interval(self) -> tuple[float, float] | None:
        """95%, for the mean score."""
        scores = self.scores()
        if np.isnan(scores).any():
            return None
        if len(self.folds) > 1:
            reach = stats.t.ppf(0.975, len(scores) - 1) * corrected_error(scores, self.test_ratio)
            return max(0.0, scores.mean() - reach), min(1.0, scores.mean() + reach)
        first = self.folds[0][0]
        if self.metric == "accuracy" and len(scores) == 1 and not self.task.multilabel and self.groups is None:
            # The bootstrap would call a perfect score certain.
            low, high = stats.binomtest(int((first.decided == first.targets).sum()), len(first.targets)).proportion_ci(
                method="wilson"
            )
            return low, high
        affordable = 5 * _CELLS // (first.targets.size * len(scores))
        low, high = np.nanpercentile(self.resampled(0, int(np.clip(affordable, 100, RESAMPLES))), [2.5, 97.5])
        return low, high


def headline_metric(task: Task, targets: np.ndarray) -> str:
    """Accuracy, unless guessing the largest class would already be right four times in five."""
    return (
        "auroc" if task.multilabel or task.of_pairs or np.bincount(targets).max() > 0.8 * len(targets) else "accuracy"
    )


def weighted_score(task: Task, metric: str, predicted: Predicted, counts: np.ndarray) -> np.ndarray:
    """The metric for each row of `counts` [resamples, graphs], or NaN. One call scores many resamples."""
    probabilities, decided, targets = predicted
    parts = []
    with np.errstate(invalid="ignore", divide="ignore"):
        if metric in ("auroc", "average_precision"):
            masks = (targets != MISSING).T if task.multilabel else [slice(None)] * task.width
            for (scores, positive), known in zip(
                task.one_against_rest(probabilities, targets).values(), masks, strict=False
            ):
                parts.append(_ranking(metric, scores, positive, counts[:, known]))
        else:
            for said, true in zip(
                decided.reshape(len(decided), -1).T, targets.reshape(len(targets), -1).T, strict=True
            ):
                known = true != MISSING
                parts.append(_agreement(metric, said[known], true[known], counts[:, known], len(task.classes)))
        return _mean_defined(np.stack(parts, axis=1))


def _mean_defined(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1)


def _agreement(metric: str, said: np.ndarray, true: np.ndarray, counts: np.ndarray, classes: int) -> np.ndarray:
    is_said, is_true = said[:, None] == np.arange(classes), true[:, None] == np.arange(classes)
    right, present = counts @ (is_said & is_true), counts @ is_true
    if metric == "accuracy":
        return right.sum(axis=1) / present.sum(axis=1)
    return _mean_defined(right / present if metric == "balanced_accuracy" else 2 * right / (present + counts @ is_said))


def _ranking(metric: str, scores: np.ndarray, positive: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if not len(scores):
        return np.full(len(counts), np.nan)
    order = np.argsort(-scores, kind="stable")
    ties = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    hits, misses = (np.add.reduceat(counts[:, order] * side[order], ties, axis=1) for side in (positive, ~positive))
    hits_so_far, pairs = hits.cumsum(axis=1), hits.sum(axis=1) * misses.sum(axis=1)
    if metric == "auroc":
        return (misses * (hits_so_far - hits / 2)).sum(axis=1) / pairs
    precision = hits_so_far / np.maximum(hits_so_far + misses.cumsum(axis=1), 1)
    return np.where(pairs > 0, (hits * precision).sum(axis=1) / hits.sum(axis=1), np.nan)


def ranking_by_group(scores: np.ndarray, positive: np.ndarray, groups: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """ROC-AUC and average precision within each of `count` groups; NaN where a group has one class."""
    score = pl.col("score")
    hits = (
        pl.DataFrame({"score": scores, "group": groups, "positive": positive})
        .select(
            "group",
            "positive",
            rank=score.rank().over("group"),
            precision=score.rank("max", descending=True).over("group", "positive")
            / score.rank("max", descending=True).over("group"),
        )
        .filter("positive")
    )
    found, ranks, precisions = (
        np.bincount(hits["group"], weights, count) for weights in (None, hits["rank"], hits["precision"])
    )
    pairs = found * (np.bincount(groups, minlength=count) - found)
    with np.errstate(invalid="ignore", divide="ignore"):
        values = {"auroc": (ranks - found * (found + 1) / 2) / pairs, "average_precision": precisions / found}
    return {name: np.where(pairs > 0, value, np.nan) for name, value in values.items()}


def corrected_error(values: np.ndarray, test_ratio: float) -> float:
    """The standard error of a mean over folds whose training sets overlap (Nadeau and Bengio, 2003)."""
    return float(np.sqrt((1 / len(values) + test_ratio) * values.var(ddof=1)))


def corrected_t_test(differences: np.ndarray, test_ratio: float) -> float:
    """The two-sided p-value of paired differences over folds."""
    error = corrected_error(differences, test_ratio)
    if error < 1e-12:
        # Differences with no spread leave only their signs as evidence.
        return 1.0 if abs(differences.mean()) < 1e-12 else 2.0 ** (1 - len(differences))
    return float(2 * stats.t.sf(abs(differences.mean()) / error, len(differences) - 1))


def bootstrap_test(differences: np.ndarray) -> float:
    """The two-sided p-value of resampled paired differences."""
    defined = differences[~np.isnan(differences)]
    smaller_side = min((defined <= 1e-12).sum(), (defined >= -1e-12).sum())
    return min(1.0, 2 * float(smaller_side + 1) / (len(defined) + 1))


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted.tolist()
