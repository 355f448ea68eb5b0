"""Targets, loss, metrics and decoding for binary, multiclass and multilabel classification, and for links."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from scipy.special import expit, softmax
from torch import Tensor
from torch.nn import functional

from graphtrain.errors import InputError, RunError, listing, suggest
from graphtrain.schema import METRICS

MISSING = -1
Scores = dict[str, float | None]


def as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def in_sorted_order(values: Iterable[str]) -> list[str]:
    """Sorted as numbers if all are numbers, otherwise as text."""
    ordered = sorted(values)
    return sorted(ordered, key=float) if all(as_number(v) is not None for v in ordered) else ordered


def _identity(label: str) -> float | str:
    """Spellings of one class, such as 1 and 1.0 or true and TRUE, share an identity."""
    number = as_number(label)
    if number is not None:
        return number
    return label.lower() if label.lower() in ("true", "false") else label


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Torch's threads spin for milliseconds after any work, on the cores that the fast engine needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Task:
    """Targets are class indices [graphs], or for multilabel 0, 1 or MISSING [graphs, labels]."""

    kind: str
    labels: list[str]
    classes: list[str]
    positive: int = 1
    # One for each class; for multilabel, the weight of each label's positives.
    weights: list[float] | None = None
    # One for each label, on the probability of the positive class.
    thresholds: list[float] | None = None

    @classmethod
    def infer(cls, labels: pl.DataFrame, kind: str, positive: str | None, source: str) -> Self:
        written = pl.concat([column.rename("") for column in labels]).drop_nulls()
        spellings = {_identity(v): v for v in sorted(written.unique(), key=lambda v: (len(v), v))[::-1]}
        classes = in_sorted_order(spellings.values())
        what = f"The label {listing(labels.columns)} of {source}"
        if len(classes) < 2:
            raise InputError(
                f"{what} has a single class ({listing(classes)}). A classifier needs two or more: "
                "add graphs of another class, or name another column with dataset.label."
            )
        fractional = any(isinstance(value, float) and value % 1 for value in spellings)
        if kind == "auto" and len(classes) > 2 and (fractional or len(classes) > max(20, len(written) / 2)):
            raise InputError(
                f"{what} has {len(classes):,} different values ({listing(classes, 3)}), so it looks "
                "like a real-valued target or an id, and graphtrain only classifies. Bin it into "
                "classes, name another column with dataset.label, or insist with task=multiclass."
            )
        if kind == "auto":
            kind = "multilabel" if labels.width > 1 else "binary" if len(classes) == 2 else "multiclass"
        if kind != "multilabel" and labels.width > 1:
            raise InputError(f"{what} is several columns, so task={kind} cannot be. Use task=multilabel.")
        if kind != "multiclass" and len(classes) > 2:
            raise InputError(f"{what} has the classes {listing(classes)}, but task={kind} takes two.")
        if positive is None:
            return cls(kind, labels.columns, classes)
        if kind == "multiclass":
            raise InputError(f"dataset.positive needs a task with two classes. {what} is multiclass.")
        if _identity(positive) not in spellings:
            raise InputError(f"dataset.positive={positive} is not a class. {suggest(positive, classes)}")
        return cls(kind, labels.columns, classes, classes.index(spellings[_identity(positive)]))

    @classmethod
    def of_links(cls) -> Self:
        """A binary task whose rows are pairs of nodes."""
        return cls("link", ["link"], ["0", "1"])

    @property
    def of_pairs(self) -> bool:
        return self.kind == "link"

    @property
    def multilabel(self) -> bool:
        return self.kind == "multilabel"

    @property
    def width(self) -> int:
        """The number of logits."""
        return len(self.labels) if self.multilabel else len(self.classes)

    def targets(self, labels: pl.DataFrame) -> np.ndarray:
        index = {_identity(name): i for i, name in enumerate(self.classes)}
        columns = []
        for column in labels:
            written = column.drop_nulls().unique().to_list()
            if unknown := [value for value in written if _identity(value) not in index]:
                raise InputError(
                    f"The column {column.name} has classes that the model does not know: "
                    f"{listing(sorted(unknown))}. It was trained on {listing(self.classes)}."
                )
            codes = {value: index[_identity(value)] for value in written}
            columns.append(column.replace_strict(codes, default=MISSING, return_dtype=pl.Int64).to_numpy())
        targets = np.stack(columns, axis=1)
        if self.multilabel:
            return np.where(targets == MISSING, MISSING, targets == self.positive)
        return targets[:, 0]

    def balanced(self, targets: np.ndarray) -> Self:
        """With class weights under which each class of `targets` weighs the same."""
        if self.multilabel:
            weights = np.maximum((targets == 0).sum(0), 1) / np.maximum((targets == 1).sum(0), 1)
        else:
            weights = len(targets) / self.width / np.maximum(np.bincount(targets, minlength=self.width), 1)
        return replace(self, weights=weights.tolist())

    def target_weights(self, targets: np.ndarray) -> np.ndarray:
        """What each target weighs in the loss, which is the weighted mean over a batch."""
        weights = np.asarray(self.weights or [1.0] * self.width, dtype=np.float32)
        if self.multilabel:
            return np.where(targets == 1, weights, targets == 0).astype(np.float32)
        return weights[targets]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The unweighted loss of each target; a missing one must be given no weight."""
        if self.multilabel:
            known = targets.clamp(min=0).to(logits.dtype)
            return functional.binary_cross_entropy_with_logits(logits, known, reduction="none")
        return functional.cross_entropy(logits, targets, reduction="none")

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise RunError(
                "The model's output is NaN or infinite. If it was training, it diverged: lower lr, or set grad_clip=1."
            )
        # In float32, large logits would tie at 1.
        wide = logits.astype(np.float64)
        return expit(wide) if self.multilabel else softmax(wide, axis=1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """The predicted targets."""
        if self.multilabel:
            return (probabilities >= np.asarray(self.thresholds or 0.5)).astype(np.int64)
        if self.thresholds is None:
            return probabilities.argmax(axis=1)
        is_positive = probabilities[:, self.positive] >= self.thresholds[0]
        return np.where(is_positive, self.positive, 1 - self.positive)

    def one_against_rest(
        self, probabilities: np.ndarray, targets: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each label or class that is ranked: the scores, and which graphs are positive."""
        if self.multilabel:
            known = targets != MISSING
            return {
                name: (probabilities[known[:, i], i], targets[known[:, i], i] == 1)
                for i, name in enumerate(self.labels)
            }
        ranked = range(self.width) if self.kind == "multiclass" else [self.positive]
        return {self.classes[i]: (probabilities[:, i], targets == i) for i in ranked}

    def with_thresholds(self, logits: np.ndarray, targets: np.ndarray, goal: str) -> Self:
        """With the decision thresholds that maximise `goal` on these graphs."""
        problems = self.one_against_rest(self.probabilities(logits), targets).values()
        return replace(self, thresholds=[_best_threshold(*problem, goal) for problem in problems])

    @_on_one_thread()
    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        """Every metric, averaged over the labels or classes for which it is defined."""
        weights = self.target_weights(targets).astype(np.float64)
        losses = self.losses(torch.tensor(logits, dtype=torch.float64), torch.tensor(targets)).numpy()
        loss = float((losses * weights).sum() / weights.sum()) if weights.any() else None
        parts = self.score_parts(self.probabilities(logits), targets).values()
        return {"loss": loss} | {name: mean_defined(p.get(name) for p in parts) for name in METRICS[1:]}

    def score_parts(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, Scores]:
        """The metrics of each label, or of the one label."""
        decided = self.decide(probabilities)
        ranking = {k: ranking_scores(*v) for k, v in self.one_against_rest(probabilities, targets).items()}
        if not self.multilabel:
            means = {m: mean_defined(r[m] for r in ranking.values()) for m in ("auroc", "average_precision")}
            return {self.labels[0]: _agreement(decided, targets, self.width) | means}
        known = targets != MISSING
        return {
            name: _agreement(decided[known[:, i], i], targets[known[:, i], i], 2) | ranking[name]
            for i, name in enumerate(self.labels)
        }

    def class_columns(self, prefix: str, targets: np.ndarray) -> dict[str, pl.Series]:
        """Targets as the user wrote them, under the names that prediction files use."""
        if not self.multilabel:
            return {prefix: pl.Series(self.classes).gather(targets)}
        names = pl.Series([None, self.classes[1 - self.positive], self.classes[self.positive]])
        return {f"{prefix}_{name}": names.gather(targets[:, i] + 1) for i, name in enumerate(self.labels)}

    def prediction_columns(self, probabilities: np.ndarray) -> dict[str, Any]:
        names = self.labels if self.multilabel else self.classes
        scores = {f"p_{name}": probabilities[:, i] for i, name in enumerate(names)}
        decided = self.class_columns("prediction", self.decide(probabilities))
        return decided | ({"p_link": probabilities[:, 1]} if self.of_pairs else scores)


def mean_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def confusion(decided: np.ndarray, targets: np.ndarray, classes: int) -> np.ndarray:
    """Counts by [true class, predicted class]."""
    # torchmetrics takes a second to import, and prediction does not need it.
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    pair = torch.tensor(decided), torch.tensor(targets)
    return multiclass_confusion_matrix(*pair, classes, validate_args=False).numpy()


def _agreement(decided: np.ndarray, targets: np.ndarray, classes: int) -> Scores:
    if not len(targets):
        return {"accuracy": None, "balanced_accuracy": None, "f1_macro": None}
    counts = confusion(decided, targets, classes)
    right, true, predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    seen = true + predicted > 0
    return {
        "accuracy": float(right.sum() / true.sum()),
        "balanced_accuracy": float((right[true > 0] / true[true > 0]).mean()),
        "f1_macro": float((2 * right[seen] / (true + predicted)[seen]).mean()),
    }


def ranking_scores(scores: np.ndarray, positive: np.ndarray) -> Scores:
    from torchmetrics.functional.classification import binary_auroc, binary_average_precision

    # torchmetrics would report 0 here.
    if positive.all() or not positive.any():
        return {"auroc": None, "average_precision": None}
    pair = torch.tensor(scores), torch.tensor(positive, dtype=torch.long)
    return {
        "auroc": float(binary_auroc(*pair, validate_args=False)),
        "average_precision": float(binary_average_precision(*pair, validate_args=False)),
    }


def _best_threshold(scores: np.ndarray, positive: np.ndarray, goal: str) -> float:
    from sklearn.metrics import roc_curve

    if positive.all() or not positive.any():
        return 0.5
    false_rate, recall, cuts = (a[1:] for a in roc_curve(positive, scores, drop_intermediate=False))
    hits, false_alarms = recall * positive.sum(), false_rate * (~positive).sum()
    gain = 2 * hits / (hits + false_alarms + positive.sum()) if goal == "f1" else recall - false_rate
    best = int(gain.argmax())
    # Halfway to the next score, so that rounding cannot flip the graph that lies on the cut.
    return float((cuts[best] + np.append(cuts, 0)[best + 1]) / 2)


def summarise(groups: Sequence[Sequence[Scores]]) -> tuple[Scores, Scores]:
    """Mean and sample deviation over folds of averaged repeats, or over one fold's repeats."""
    means: Scores = {}
    deviations: Scores = {}
    for name in groups[0][0]:
        if len(groups) == 1:
            values = [scores[name] for scores in groups[0]]
        else:
            values = [mean_defined(scores[name] for scores in group) for group in groups]
        defined = [value for value in values if value is not None]
        # A mean over only the folds where a metric exists would pass for a mean over all.
        complete = len(defined) == len(values)
        means[name] = float(np.mean(defined)) if complete else None
        deviations[name] = float(np.std(defined, ddof=1)) if complete and len(values) > 1 else None
    return means, deviations
