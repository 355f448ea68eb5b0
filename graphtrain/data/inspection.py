"""What is in a data set, and what in it would spoil a result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.chunks import named, user_columns
from graphtrain.data.colours import graph_hashes
from graphtrain.data.dataset import Dataset
from graphtrain.data.graphs import Columns
from graphtrain.data.splits import PARTS, Split
from graphtrain.errors import counted, listing
from graphtrain.tasks import MISSING

# A column gives the label away if it alone reaches this balanced accuracy on held-out graphs.
_GIVEAWAY = 0.98
_SAMPLE_PER_CLASS = 300
_LEAST_PER_CLASS = 10
# Duplicates are serious once they are this share of the graphs concerned.
_SERIOUS_SHARE = 0.01


@dataclass(frozen=True)
class Finding:
    text: str
    serious: bool


def statistics(data: Dataset) -> dict[str, Any]:
    nodes, edges = data.graphs.sizes(data.rows)
    isolated = loops = 0
    degree_counts = np.zeros(1, dtype=np.int64)
    for _, block in data.graphs.blocks(data.rows):
        pairs = block.global_edges()
        is_loop = pairs[:, 0] == pairs[:, 1]
        loops += int(is_loop.sum())
        isolated += int((np.bincount(pairs[~is_loop].ravel(), minlength=len(block.node)) == 0).sum())
        counts = np.bincount(block.degrees(), minlength=len(degree_counts))
        degree_counts = counts + np.pad(degree_counts, (0, len(counts) - len(degree_counts)))
    present = np.flatnonzero(degree_counts)
    median = int(np.searchsorted(np.cumsum(degree_counts), nodes.sum() / 2))
    return {
        "nodes_per_graph": _spread(nodes),
        "edges_per_graph": _spread(edges),
        "degree": {
            "min": int(present[0]),
            "median": median,
            "mean": float(edges.sum() / nodes.sum()),
            "max": int(present[-1]),
        },
        "class_counts": class_counts(data),
        "node_features": _kinds(data.graphs.node),
        "edge_features": _kinds(data.graphs.edge),
        "isolated_nodes": isolated,
        "edgeless_graphs": int((edges == 0).sum()),
        "self_loops": loops,
        "merged_edges": data.store.content.merged_edges,
    }


def class_counts(data: Dataset) -> dict[str, Any]:
    task, targets = data.task, data.targets
    if task.of_pairs:
        return {}
    if not task.multilabel:
        return dict(zip(task.classes, np.bincount(targets, minlength=task.width).tolist(), strict=True))
    states = {"positive": 1, "negative": 0, "missing": MISSING}
    return {
        name: {state: int((targets[:, i] == code).sum()) for state, code in states.items()}
        for i, name in enumerate(task.labels)
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    return {
        "min": int(values.min()),
        "median": float(np.median(values)),
        "mean": float(values.mean()),
        "max": int(values.max()),
    }


def _kinds(columns: Columns) -> dict[str, str]:
    return dict.fromkeys(columns.number_names, "number") | {
        name: f"{len(values)} categories" for name, values in columns.categories.items()
    }


def findings(data: Dataset, splits: list[Split], graph_features: list[str], unused_columns: bool) -> list[Finding]:
    """`unused_columns` also checks the columns of the graph table that are not features."""
    if data.task.of_pairs:
        return list(_duplicates(data, splits))
    return [
        *_duplicates(data, splits),
        *_single_classes(data, splits),
        *_giveaways(data, splits[0].train, graph_features, unused_columns),
    ]


def _duplicates(data: Dataset, splits: list[Split]) -> Iterator[Finding]:
    hashes = graph_hashes(data.store)[data.rows]
    if data.side_columns:
        hashes ^= data.table.select(data.side_columns).hash_rows().to_numpy()
    _, family, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    seen = [np.isin(family[split.test], family[split.train]) for split in splits]
    if count := sum(int(mask.sum()) for mask in seen):
        total = sum(map(len, seen))
        example = next(
            data.ids[int(split.test[mask][0])] for split, mask in zip(splits, seen, strict=True) if mask.any()
        )
        yield Finding(
            f"Identical graphs across splits: {count:,} of {total:,} test graphs (such as {example}) are also in "
            "training, by Weisfeiler-Lehman hash, so the test score may flatter",
            count >= _SERIOUS_SHARE * total,
        )
    conflicting = np.zeros(len(sizes), dtype=bool)
    for targets in data.targets.reshape(len(data), -1).T:
        known = targets != MISSING
        pairs = np.unique(family[known] * (data.task.width + 2) + targets[known])
        conflicting |= np.bincount(pairs // (data.task.width + 2), minlength=len(sizes)) > 1
    if count := int(sizes[conflicting].sum()):
        examples = data.ids.gather(np.flatnonzero(family == conflicting.argmax()))
        yield Finding(
            f"Conflicting labels: {counted(count, 'graph')} (such as {listing(examples, 3)}) are identical to a graph "
            "with another label",
            count >= _SERIOUS_SHARE * len(data),
        )


def _single_classes(data: Dataset, splits: list[Split]) -> Iterator[Finding]:
    for part in PARTS:
        for i, split in enumerate(splits):
            targets = data.targets[getattr(split, part)].reshape(-1, len(data.task.labels)).T
            lone = [
                name
                for name, values in zip(data.task.labels, targets, strict=True)
                if len(set(values.tolist()) - {MISSING}) < 2
            ]
            if lone:
                fold = f" of fold {i}" if len(splits) > 1 else ""
                yield Finding(
                    f"The {part} split{fold} has one class only in {listing(lone, 4)}, so its scores say little", True
                )
                break


def _giveaways(data: Dataset, train: np.ndarray, graph_features: list[str], unused_columns: bool) -> Iterator[Finding]:
    columns = [
        c
        for c in user_columns(data.table)
        if c not in (*data.task.labels, *data.side_columns) and (unused_columns or named([c], graph_features))
    ]
    for label, targets in zip(data.task.labels, data.targets.reshape(len(data), -1).T, strict=True):
        order = np.random.default_rng(0).permutation(train)
        classes = [
            order[targets[order] == value][:_SAMPLE_PER_CLASS]
            for value in np.unique(targets[train])
            if value != MISSING
        ]
        classes = [members for members in classes if len(members) >= _LEAST_PER_CLASS]
        if len(classes) < 2:
            continue
        sample = np.concatenate(classes)
        for name in columns:
            if _predicts(_as_ordinal(data.table[name].gather(sample)), targets[sample]):
                is_used = bool(named([name], graph_features))
                advice = "take it out of dataset.graph_features" if is_used else "it is not used as a feature"
                yield Finding(f"The column {name} gives the label {label} away; {advice}", is_used)
        if data.task.multilabel:
            continue
        for (kind, name), summary in _feature_summaries(data, sample).items():
            if _predicts(summary, targets[sample]):
                yield Finding(
                    f"The {kind} feature {name} gives the label away. If it should not, set dataset.ignore=[{name}]",
                    True,
                )


def _as_ordinal(column: pl.Series) -> np.ndarray:
    numbers = column.cast(pl.Float64, strict=False)
    ordered = numbers if numbers.null_count() == column.null_count() else column
    return ordered.rank("dense").fill_null(0).to_numpy()[:, None]


def _feature_summaries(data: Dataset, sample: np.ndarray) -> dict[tuple[str, str], np.ndarray]:
    """For each feature, its least and greatest value in each graph."""
    pieces: dict[tuple[str, str], list[np.ndarray]] = {}
    for _, block in data.graphs.blocks(data.rows[sample]):
        for kind, columns, ptr in (("node", block.node, block.node_ptr), ("edge", block.edge, block.edge_ptr)):
            filled = np.diff(ptr) > 0
            for name, values in zip(columns.names, (*columns.numbers.T, *columns.codes.T), strict=True):
                summary = np.full((len(block), 2), np.nan)
                if filled.any():
                    summary[filled] = np.stack(
                        [bound.reduceat(values, ptr[:-1][filled]) for bound in (np.fmin, np.fmax)], axis=1
                    )
                pieces.setdefault((kind, name), []).append(summary)
    return {key: np.concatenate(summaries) for key, summaries in pieces.items()}


def _predicts(values: np.ndarray, targets: np.ndarray) -> bool:
    from sklearn.tree import DecisionTreeClassifier

    classes = np.unique(targets)
    tree = DecisionTreeClassifier(max_leaf_nodes=2 * len(classes), random_state=0).fit(values[::2], targets[::2])
    right = tree.predict(values[1::2]) == targets[1::2]
    return bool(np.mean([right[targets[1::2] == value].mean() for value in classes]) >= _GIVEAWAY)
