"""A store together with its ids and labels: the graphs that a run can use."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from graphtrain.data.cells import is_blank
from graphtrain.data.chunks import (
    ID,
    IMAGE_HASH,
    NO_NODES,
    PROBLEM,
    SPLIT,
    WHERE,
    Source,
    find_column,
    named,
    plain_name,
    spelt_like,
    user_columns,
)
from graphtrain.data.graphs import Graphs
from graphtrain.data.images import with_images_checked
from graphtrain.data.store import Store
from graphtrain.errors import InputError, counted, listing
from graphtrain.events import log
from graphtrain.files import json_digest
from graphtrain.schema import DatasetSpec
from graphtrain.tasks import Task

_LABEL_NAMES = ("label", "labels", "y", "class", "target", "graph_label")
_BOOKKEEPING = {"id", "name", "index", "smiles", "split", "fold", "group", "subject", "mask", "set", "file", "filename"}


def graph_ids(table: pl.DataFrame, column: str | None, first_position: int = 0) -> pl.Series:
    if column is not None:
        return table[find_column(column, user_columns(table), "dataset.id")].alias(ID)
    positions = pl.int_range(first_position, first_position + table.height, eager=True).cast(pl.String)
    return (table[ID].fill_null(positions) if ID in table.columns else positions).alias(ID)


@dataclass(frozen=True)
class Dataset:
    """`table`, `targets`, `rows` and `positions` have an entry for each usable graph."""

    name: str
    store: Store
    table: pl.DataFrame
    task: Task
    targets: np.ndarray
    rows: np.ndarray  # where each graph lies in the store
    positions: np.ndarray  # where it stood in the input, before any was dropped
    skipped: pl.DataFrame  # the table rows of the others
    side_columns: list[str]  # those of `table` that stand for the text and the image

    @classmethod
    def of(
        cls, store: Store, name: str, spec: DatasetSpec, task: Task | str = "auto", split_column: str | None = None
    ) -> Self:
        """`task` is the kind of task to infer, or the task of a trained model."""
        table = store.content.table
        if table.is_empty():
            raise InputError(f"{name} holds no graphs.")
        table = table.with_columns(_checked_ids(table, spec))
        packed = table[PROBLEM].is_null().to_numpy()
        is_link = (task if isinstance(task, str) else task.kind) == "link"
        taken = filter(None, (spec.id, split_column, spec.text, spec.image, *spec.graph_features, *spec.ignore))
        labels = [] if is_link else _label_columns(table, store.content.source, spec.label, list(taken), name)
        sides = [find_column(spec.text, user_columns(table), "dataset.text")] if spec.text else []
        if named(labels, sides):
            raise InputError(f"{sides[0]} is the label, so it cannot be dataset.text.")
        if spec.image:
            table = with_images_checked(table, find_column(spec.image, user_columns(table), "dataset.image"))
            sides.append(IMAGE_HASH)
        if leaked := named(labels, spec.graph_features):
            raise InputError(f"{listing(leaked)} is the label, so it cannot be in dataset.graph_features.")
        table = table.with_columns(_without_blanks(table[column]) for column in labels)
        if len(labels) == 1:
            no_label = pl.when(pl.col(labels[0]).is_null()).then(pl.lit(f"it has no label in {labels[0]}"))
            table = table.with_columns(pl.col(PROBLEM).fill_null(no_label))

        usable = table[PROBLEM].is_null().to_numpy()
        skipped, table = table.filter(~usable), table.filter(usable)
        invalid = skipped.filter(pl.col(PROBLEM) != NO_NODES)
        if table.is_empty() or (invalid.height and spec.on_invalid == "error"):
            remedy = "Correct the data" + (", or drop them with dataset.on_invalid=skip." if table.height else ".")
            worst = skipped if table.is_empty() else invalid
            raise InputError(f"{name} has {counted(worst.height, 'invalid graph')}:\n{problem_lines(worst)}\n{remedy}")
        if isinstance(task, str):
            task = Task.of_links() if is_link else Task.infer(table.select(labels), task, spec.positive, name)
        elif not is_link and len(labels) != len(task.labels):
            raise InputError(f"The model predicts {listing(task.labels)}, but {name} has {listing(labels)}.")
        elif not is_link:
            labels = _in_the_order_of(task.labels, labels)
        rows = (np.cumsum(packed) - 1)[usable]
        # Graphs whose links are wanted are all of one class, as far as splits go.
        targets = np.zeros(table.height, dtype=np.int64) if is_link else task.targets(table.select(labels))
        return cls(name, store, table, task, targets, rows, np.flatnonzero(usable), skipped, sides)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def graphs(self) -> Graphs:
        return self.store.content.graphs

    @property
    def source(self) -> Source:
        return self.store.content.source

    @property
    def ids(self) -> pl.Series:
        return self.table[ID]

    def column(self, name: str, key: str) -> pl.Series:
        return self.table[find_column(name, user_columns(self.table), key)]

    def counts(self) -> dict[str, Any]:
        nodes, edges = self.graphs.sizes(self.rows)
        return {
            "graphs": len(self),
            "nodes": int(nodes.sum()),
            "edges": int(edges.sum()),
            "skipped": self.skipped.height,
            "classes": [] if self.task.of_pairs else self.task.classes,
        } | ({"tasks": self.task.labels} if self.task.multilabel else {})

    @cached_property
    def digest(self) -> str:
        """A hash of the graphs, their ids, their labels and the other columns of their table."""
        content = self.table.select(ID, *user_columns(self.table)).write_csv(include_header=False)
        table = hashlib.sha256(content.encode() + self.targets.tobytes()).hexdigest()
        return json_digest([self.store.digest, table])

    @property
    def hashes(self) -> dict[str, str]:
        """The images are apart, so that runs with and without them count as runs on the same data."""
        images = (
            {"image_hash": json_digest(self.table[IMAGE_HASH].to_list())} if IMAGE_HASH in self.side_columns else {}
        )
        return {"data_hash": self.digest} | images


def problem_lines(rejected: pl.DataFrame, most: int = 5) -> str:
    rows = rejected.select(ID, WHERE, PROBLEM).head(most).rows()
    lines = [f"  graph {graph} ({where}): {problem}" for graph, where, problem in rows]
    return "\n".join(lines + [f"  and {rejected.height - most:,} more"] * (rejected.height > most))


def _checked_ids(table: pl.DataFrame, spec: DatasetSpec) -> pl.Series:
    ids = graph_ids(table, spec.id)
    if ids.has_nulls():
        where = table[WHERE].filter(ids.is_null())[0]
        raise InputError(f"The id column {spec.id} is empty in {where}. Fill it in, or unset dataset.id.")
    if spec.test_path and ids.is_duplicated().any():
        # Two files may each count their graphs from the start.
        ids = ("test/" + ids).zip_with(table[SPLIT].eq_missing("test"), ids).alias(ID)
    if (repeated := ids.filter(ids.is_duplicated())).len():
        places = table[WHERE].filter(ids == repeated[0])
        raise InputError(
            f"The graph id '{repeated[0]}' is a duplicate: {places[0]} and {places[1]}. "
            "Give each graph its own id, or name another column with dataset.id."
        )
    return ids


def _in_the_order_of(trained: list[str], labels: list[str]) -> list[str]:
    columns = {spelling: label for label, spelling in spelt_like(labels, trained).items()}
    if set(columns) == set(trained):
        return [columns[label] for label in trained]
    log.warning("The model predicts %s, and is scored against %s, in that order", listing(trained), listing(labels))
    return labels


def _without_blanks(labels: pl.Series) -> pl.Series:
    """Among numbers, or true and false, NA and NaN are missing labels and not classes."""
    blank = is_blank(labels) | (labels.str.to_lowercase() == "nan")
    rest = labels.filter(~blank)
    is_value = rest.cast(pl.Float64, strict=False).is_not_null() | rest.str.to_lowercase().is_in(["true", "false"])
    return labels.clone().scatter(blank.arg_true(), None) if len(rest) and is_value.all() else labels


def _label_columns(
    table: pl.DataFrame, source: Source, wanted: list[str], taken: Iterable[str], name: str
) -> list[str]:
    columns = user_columns(table)
    free = [column for column in columns if column not in named(columns, taken)]
    usable = [c for c in free if plain_name(c).split("_")[-1] not in _BOOKKEEPING and table[c].count()]
    if wanted == ["all"] and "all" not in columns and usable:
        return usable
    if wanted:
        found = [
            [n] if n in columns else named(columns, [n]) or [find_column(n, columns, "dataset.label")] for n in wanted
        ]
        return list(dict.fromkeys(column for matches in found for column in matches))
    if source.labels:
        return source.labels
    candidates = named(free, _LABEL_NAMES) or [c for c in usable if _looks_like_classes(table[c])] or usable
    if len(candidates) == 1:
        return candidates
    if not candidates:
        raise InputError(
            f"{name} has no labels (its graph columns: {listing(columns)}). Add a column or a file of "
            "labels, or name the column with dataset.label=NAME. To predict links, set task=link."
        )
    raise InputError(
        f"Several columns of {name} could be the label: {listing(candidates, 30)}. "
        "Choose with dataset.label=NAME, or dataset.label=[A,B] for multilabel."
    )


def _looks_like_classes(column: pl.Series) -> bool:
    values = column.drop_nulls()
    fractional = (values.cast(pl.Float64, strict=False).fill_nan(None) % 1 != 0).any()
    return not fractional and 2 <= values.n_unique() <= max(2, min(50, len(values) // 2))
