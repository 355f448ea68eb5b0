"""Many graphs in a few flat arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

# Whole-set passes work through this many nodes plus edges at a time, which bounds their memory.
BLOCK_SIZE = 1_000_000


def offsets(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    ptr = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=ptr[1:])
    return ptr


def owners(ptr: np.ndarray) -> np.ndarray:
    """For each row, the graph that it belongs to."""
    return np.repeat(np.arange(len(ptr) - 1), np.diff(ptr))


def gather_rows(ptr: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the graphs `indices`, in that order, and their new offsets."""
    starts = ptr[indices]
    counts = ptr[indices + 1] - starts
    new_ptr = offsets(counts)
    return np.repeat(starts - new_ptr[:-1], counts) + np.arange(new_ptr[-1]), new_ptr


def cut(indices: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """`indices` in consecutive runs whose sizes add up to about `budget`."""
    if not len(indices):
        return []
    return np.split(indices, np.flatnonzero(np.diff(offsets(sizes)[:-1] // budget)) + 1)


def number_text(number: float | np.floating) -> str:
    return str(int(number)) if float(number).is_integer() else str(number)


@dataclass(frozen=True)
class Columns:
    """Raw features, a row for each node or edge. NaN and the code -1 mean an empty cell."""

    numbers: np.ndarray  # float32 [rows, len(number_names)]
    number_names: list[str]
    codes: np.ndarray  # int32 [rows, len(categories)]
    categories: dict[str, list[str]]

    @classmethod
    def of(
        cls, rows: int, numbers: dict[str, np.ndarray] | None = None, texts: dict[str, pl.Series] | None = None
    ) -> Self:
        numbers, texts = numbers or {}, texts or {}
        values = np.empty((rows, len(numbers)), dtype=np.float32)
        # A value beyond float32 becomes infinite, which cleaning then reports.
        with np.errstate(over="ignore"):
            for i, column in enumerate(numbers.values()):
                values[:, i] = column
        codes = np.empty((rows, len(texts)), dtype=np.int32)
        categories = {}
        for i, (name, text) in enumerate(texts.items()):
            categories[name] = text.drop_nulls().unique().sort().cast(pl.String).to_list()
            if text.dtype == pl.String:
                places = text.cast(pl.Enum(categories[name])).to_physical().cast(pl.Int32)
            else:
                places = text.rank("dense").cast(pl.Int32) - 1
            codes[:, i] = places.fill_null(-1).to_numpy()
        return cls(values, list(numbers), codes, categories)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def names(self) -> list[str]:
        return [*self.number_names, *self.categories]

    def number(self, name: str) -> np.ndarray:
        return self.numbers[:, self.number_names.index(name)]

    def code(self, name: str) -> np.ndarray:
        return self.codes[:, list(self.categories).index(name)]

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, numbers=self.numbers.take(rows, axis=0), codes=self.codes.take(rows, axis=0))

    def select(self, names: Sequence[str]) -> Self:
        """Only the columns `names`, in that order."""
        numeric = [name for name in names if name in self.number_names]
        categorical = [name for name in names if name in self.categories]
        if [*numeric, *categorical] == self.names:
            return self
        return type(self)(
            self.numbers[:, [self.number_names.index(name) for name in numeric]],
            numeric,
            self.codes[:, [list(self.categories).index(name) for name in categorical]],
            {name: self.categories[name] for name in categorical},
        )

    def renamed(self, names: dict[str, str]) -> Self:
        categories = {names[name]: values for name, values in self.categories.items()}
        return replace(self, number_names=[names[name] for name in self.number_names], categories=categories)

    def join(self, other: "Columns") -> Self:
        return type(self)(
            np.hstack([self.numbers, other.numbers]),
            self.number_names + other.number_names,
            np.hstack([self.codes, other.codes]),
            self.categories | other.categories,
        )

    def as_categories(self, names: Sequence[str]) -> Self:
        """With those of `names` that are numeric turned into categories."""
        texts = {}
        for name in [name for name in self.number_names if name in names]:
            values, inverse = np.unique(self.number(name), return_inverse=True)
            words = [None if np.isnan(value) else number_text(value) for value in values]
            texts[name] = pl.Series(words, dtype=pl.String).gather(inverse)
        if not texts:
            return self
        return self.select([n for n in self.names if n not in texts]).join(Columns.of(len(self), texts=texts))


@dataclass(frozen=True)
class Graphs:
    node_ptr: np.ndarray  # int64 [graphs + 1]
    edge_ptr: np.ndarray  # int64 [graphs + 1]
    edges: np.ndarray  # int32 [edges, 2]: source and target, counted within their graph
    node: Columns
    edge: Columns
    # Node features computed from the structure: name -> float32 [nodes, width].
    derived: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.node_ptr) - 1

    def sizes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The node and edge counts of the graphs `indices`."""
        return (
            self.node_ptr[indices + 1] - self.node_ptr[indices],
            self.edge_ptr[indices + 1] - self.edge_ptr[indices],
        )

    def global_edges(self) -> np.ndarray:
        """int64 [edges, 2], with nodes counted over all graphs."""
        return self.edges + np.repeat(self.node_ptr[:-1], np.diff(self.edge_ptr))[:, None]

    def degrees(self) -> np.ndarray:
        """The number of edges into each node."""
        return np.bincount(self.global_edges()[:, 1], minlength=len(self.node))

    def take(self, indices: np.ndarray) -> Self:
        nodes, node_ptr = gather_rows(self.node_ptr, indices)
        edges, edge_ptr = gather_rows(self.edge_ptr, indices)
        derived = {name: values.take(nodes, axis=0) for name, values in self.derived.items()}
        pairs = self.edges.take(edges, axis=0)
        return type(self)(node_ptr, edge_ptr, pairs, self.node.take(nodes), self.edge.take(edges), derived)

    def take_edges(self, rows: np.ndarray) -> Self:
        """Only the edges `rows`, which must stay grouped by graph."""
        counts = np.bincount(owners(self.edge_ptr)[rows], minlength=len(self))
        return replace(self, edge_ptr=offsets(counts), edges=self.edges[rows], edge=self.edge.take(rows))

    def blocks(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, Self]]:
        """The graphs `indices` in pieces of bounded size, each with its part of `indices`."""
        nodes, edges = self.sizes(indices)
        for part in cut(indices, nodes * (1 + len(self.node.names) // 8) + edges, BLOCK_SIZE):
            yield part, self.take(part)
