"""Simple classifiers that a graph network has to beat. Each is tuned on validation graphs only."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC, LinearSVC

from graphtrain.data.colours import mix, refine, row_hashes
from graphtrain.data.dataset import Dataset
from graphtrain.data.features import Features
from graphtrain.data.graphs import Columns, owners
from graphtrain.data.splits import Split
from graphtrain.schema import DatasetSpec, ModelSpec
from graphtrain.statistics import Predicted, weighted_score
from graphtrain.tasks import MISSING

# Above this, the three kernel matrices would take over 400 MB, and a linear classifier takes over.
MOST_KERNEL_GRAPHS = 6_000
_ROUNDS = (1, 3, 5)
# An estimator, and what gives it the inputs of some graphs, given the graphs that it is fitted on.
Candidate = tuple[Any, Callable[[np.ndarray, np.ndarray], Any]]


@dataclass(frozen=True)
class Baselines:
    data: Dataset
    metric: str
    continuous: bool
    spec: DatasetSpec

    @property
    def _class_weight(self) -> str | None:
        return None if self.metric == "accuracy" else "balanced"

    def majority(self, splits: list[Split]) -> Iterator[Predicted]:
        for split in splits:
            yield self._best(split, [(DummyClassifier(), _rows_of(np.zeros((len(self.data), 1))))])

    def structure_blind(self, splits: list[Split]) -> Iterator[Predicted]:
        """Logistic regression or a random forest, on the mean and the sum of a graph's node features."""
        for split in splits:
            pooled = self._pooled(split.train)
            inputs = _rows_of(StandardScaler(with_mean=False).fit(pooled[split.train]).transform(pooled))
            linear = [LogisticRegression(C=c, max_iter=300, class_weight=self._class_weight) for c in (0.01, 1, 100)]
            forests = [
                RandomForestClassifier(100, min_samples_leaf=n, class_weight=self._class_weight, random_state=0)
                for n in (1, 5)
            ]
            yield self._best(split, [(estimator, inputs) for estimator in (*linear, *forests)])

    def weisfeiler_lehman(self, splits: list[Split]) -> Iterator[Predicted]:
        """An SVM on square-rooted, normalised subtree counts."""
        counts = self._subtree_counts()
        candidates: list[Candidate] = []
        for rounds in _ROUNDS:
            vectors = normalize(sparse.hstack(counts[: rounds + 1], format="csr").sqrt())
            if len(self.data) > MOST_KERNEL_GRAPHS:
                candidates += [
                    (LinearSVC(C=c, class_weight=self._class_weight, random_state=0), _rows_of(vectors))
                    for c in (0.1, 1, 10)
                ]
            else:
                kernel = _kernel_of(
                    np.vstack(
                        [
                            (vectors[i : i + 500] @ vectors.T).astype(np.float32).toarray()
                            for i in range(0, len(self.data), 500)
                        ]
                    )
                )
                candidates += [
                    (SVC(C=c, kernel="precomputed", class_weight=self._class_weight), kernel) for c in (1, 10, 100)
                ]
        for split in splits:
            yield self._best(split, candidates)

    def _pooled(self, train: np.ndarray) -> Any:
        data, blocks = self.data, []
        features = Features.fit(data, train, ModelSpec(layer="mlp"), self.continuous, self.spec)
        for _, block in data.graphs.blocks(data.rows):
            x, sizes = features.encode(block, Counter()).x, np.diff(block.node_ptr)[:, None]
            places = np.repeat(owners(block.node_ptr), x.slots.shape[1]), x.slots.ravel()
            sums = sparse.csr_matrix((x.values.ravel(), places), shape=(len(block), x.width))
            blocks.append(sparse.hstack([sums.multiply(1 / sizes), sums, np.log(sizes)]))
        own = features.graph_attr(data.table, Counter())
        return sparse.hstack([sparse.vstack(blocks), *([] if own is None else [own])], format="csr")

    def _subtree_counts(self) -> list[Any]:
        """For each round, [graphs, colours]. Nodes start from their categories, or else their degree."""
        data = self.data
        graph_of, colours = [], [list[np.ndarray]() for _ in range(max(_ROUNDS) + 1)]
        done = 0
        for _, block in data.graphs.blocks(data.rows):
            start = _category_hashes(block.node) if block.node.categories else mix(block.degrees().astype(np.uint64))
            for found, this_round in zip(
                colours, refine(block, start, _category_hashes(block.edge), max(_ROUNDS)), strict=True
            ):
                found.append(this_round)
            graph_of.append(owners(block.node_ptr) + done)
            done += len(block)
        rows = np.concatenate(graph_of)
        columns = (np.unique(np.concatenate(found), return_inverse=True)[1] for found in colours)
        return [sparse.csr_matrix((np.ones(len(rows)), (rows, column))) for column in columns]

    def _best(self, split: Split, candidates: Iterable[Candidate]) -> Predicted:
        best, best_score = None, -np.inf
        for candidate in candidates:
            val, test = self._answers(split, candidate)
            score = np.nan_to_num(weighted_score(self.data.task, self.metric, val, np.ones((1, len(split.val))))[0])
            if score > best_score:
                best, best_score = test, score
        assert best is not None
        return best

    def _answers(self, split: Split, candidate: Candidate) -> list[Predicted]:
        """For the validation graphs and for the test graphs."""
        task, targets, asked = (self.data.task, self.data.targets, np.concatenate([split.val, split.test]))
        if task.multilabel:
            per_label = [
                _class_scores(candidate, split.train[column[split.train] != MISSING], column, asked, 2)
                for column in targets.T
            ]
            scores = np.stack([columns[:, 1] for columns in per_label], axis=1)
        else:
            scores = _class_scores(candidate, split.train, targets, asked, task.width)
        return [
            Predicted(scores[part], task.decide(scores[part]), targets[asked[part]])
            for part in np.split(np.arange(len(asked)), [len(split.val)])
        ]


def _rows_of(matrix: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
    return lambda graphs, train: matrix[graphs]


def _kernel_of(kernel: np.ndarray) -> Callable[[np.ndarray, np.ndarray], Any]:
    return lambda graphs, train: kernel.take(graphs, axis=0).take(train, axis=1)


def _category_hashes(columns: Columns) -> np.ndarray:
    return row_hashes(columns.select(list(columns.categories)))


def _class_scores(
    candidate: Candidate, train: np.ndarray, targets: np.ndarray, asked: np.ndarray, classes: int
) -> np.ndarray:
    """[asked, classes], which rank like probabilities. A class that training lacks gets 0."""
    estimator, inputs = candidate
    scores, seen = np.zeros((len(asked), classes)), np.unique(targets[train])
    if len(seen) < 2:
        scores[:, seen] = 1
        return scores
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(inputs(train, train), targets[train])
    if isinstance(estimator, SVC | LinearSVC):
        margins = estimator.decision_function(inputs(asked, train))
        scores[:, seen] = softmax(np.stack([0 * margins, margins], axis=1) if margins.ndim == 1 else margins, axis=1)
    else:
        scores[:, seen] = estimator.predict_proba(inputs(asked, train))
    return scores
