"""Hiding edges, drawing pairs that are no edges, and describing a pair by the edges left in view.

Every draw is a hash of a seed and the graph, so it depends on neither the batch nor the worker.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from graphtrain.data.colours import mix
from graphtrain.data.graphs import Graphs, cut, offsets, owners

PAIR_FEATURES = 6
# Two-step walks that are followed at once, which bounds the memory that hubs take.
_WALKS_AT_ONCE = 4_000_000


class Pairs(NamedTuple):
    ends: np.ndarray  # int64 [2, pairs], with nodes counted over all the graphs
    ptr: np.ndarray


class Adjacency:
    """Which nodes are joined, in either direction. A self-loop joins nothing.

    The pairs of nodes of each graph are numbered, graph after graph. A pair is free if no edge joins it.
    """

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        sizes, edges = np.diff(graphs.node_ptr), graphs.edges.astype(np.int64)
        self._first = offsets(sizes * (sizes - 1) // 2)
        low, high = edges.min(axis=1), edges.max(axis=1)
        self.pair_of_edge = np.where(
            low == high, -1, self._first[owners(graphs.edge_ptr)] + high * (high - 1) // 2 + low
        )
        self.joined = np.unique(self.pair_of_edge[low != high])
        self.joined_ptr = np.searchsorted(self.joined, self._first)
        self.free_ptr = self._first - self.joined_ptr

    def ends(self, pairs: np.ndarray) -> np.ndarray:
        """[2, pairs], the lower node first."""
        graph = np.searchsorted(self._first, pairs, side="right") - 1
        local = pairs - self._first[graph]
        high = ((1 + np.sqrt(1 + 8.0 * local)) / 2).astype(np.int64)
        # The root of a large number may be rounded across a whole one.
        high += (local >= high * (high + 1) // 2).astype(np.int64) - (local < high * (high - 1) // 2)
        return np.stack([local - high * (high - 1) // 2, high]) + self.graphs.node_ptr[graph]

    def free(self, ranks: np.ndarray) -> np.ndarray:
        """The ends of the free pairs that have these ranks among all free pairs."""
        return self.ends(ranks + np.searchsorted(self.joined - np.arange(len(self.joined)), ranks, side="right"))

    def all_free(self, at_once: int) -> Iterator[np.ndarray]:
        for start in range(0, self.free_ptr[-1], at_once):
            yield self.free(np.arange(start, min(start + at_once, self.free_ptr[-1])))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        ends, count = self.ends(self.joined), len(self.graphs.node)
        return sparse.csr_array((np.ones(ends.size), (ends.ravel(), ends[::-1].ravel())), shape=(count, count))

    def common_neighbours(self, ends: np.ndarray) -> np.ndarray:
        return self._overlaps(ends)[0].astype(np.int64)

    def features(self, ends: np.ndarray) -> np.ndarray:
        """[pairs, PAIR_FEATURES], the same for a pair and its reverse."""
        shared, allocation, long_paths = self._overlaps(ends)
        degrees = np.sort(np.diff(self.matrix.indptr)[ends], axis=0)
        jaccard = shared / np.maximum(degrees.sum(axis=0) - shared, 1)
        return np.stack([*np.log1p([shared, allocation, long_paths, *degrees]), jaccard], axis=1, dtype=np.float32)

    def _overlaps(self, ends: np.ndarray) -> np.ndarray:
        """Common neighbours, the sum of their inverse degrees, and walks of three steps."""
        matrix, found = self.matrix, np.zeros((3, ends.shape[1]))
        degrees = np.diff(matrix.indptr)
        costs = (matrix @ degrees)[ends[0]] + degrees[ends[1]]
        for part in cut(np.arange(ends.shape[1]), costs, _WALKS_AT_ONCE):
            first, second = matrix[ends[0, part]], matrix[ends[1, part]]
            shared = first * second
            found[:, part] = (
                shared.sum(axis=1),
                shared @ (1 / np.maximum(degrees, 1)),
                ((first @ matrix) * second).sum(axis=1),
            )
        return found


@dataclass(frozen=True)
class Links:
    """How the pairs of a graph are drawn: its hidden edges, then `negatives` free pairs for each."""

    share: float
    negatives: int
    seed: int
    directed: bool
    pair_features: bool

    def hidden_counts(self, adjacency: Adjacency) -> np.ndarray:
        """Never more than the free pairs can match, or a graph's density would give its labels away."""
        joined = np.diff(adjacency.joined_ptr)
        wanted = np.clip(np.round(self.share * joined).astype(np.int64), np.minimum(joined, 1), joined)
        return np.minimum(wanted, np.diff(adjacency.free_ptr) // self.negatives)

    def labels(self, hidden: np.ndarray) -> np.ndarray:
        counts = np.stack([hidden, hidden * self.negatives], axis=1)
        return np.repeat(np.tile([1, 0], len(hidden)), counts.ravel())

    def draw(self, graphs: Graphs, keys: np.ndarray, epoch_seed: int | None) -> tuple[Graphs, Pairs]:
        """The graphs without their hidden edges, and the pairs. Without `epoch_seed`, those for scoring."""
        adjacency = Adjacency(graphs)
        counts = self.hidden_counts(adjacency)
        salts = _hashes(np.full(len(keys), 2 * self.seed if epoch_seed is None else 2 * epoch_seed + 1), keys)
        hidden = _hide(adjacency, counts, _hashes(salts, 0))
        visible = graphs.take_edges(np.flatnonzero(~np.isin(adjacency.pair_of_edge, hidden)))

        ptr, is_hidden = offsets(counts * (1 + self.negatives)), self.labels(counts) == 1
        ends = np.empty((2, ptr[-1]), dtype=np.int64)
        ends[:, is_hidden] = adjacency.ends(hidden)
        ends[:, ~is_hidden] = adjacency.free(_free_ranks(adjacency, counts * self.negatives, _hashes(salts, 1)))
        if self.directed:
            ends = np.where(_row_hashes(ptr, _hashes(salts, 2)) % np.uint64(2) == 0, ends, ends[::-1])
            scale = np.array([len(graphs.node), 1])
            points_back = is_hidden & ~np.isin(scale @ ends, graphs.global_edges() @ scale)
            ends = np.where(points_back, ends[::-1], ends)
        return visible, Pairs(ends, ptr)


def _hashes(salts: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    return mix(mix(salts.astype(np.uint64)) + np.asarray(values).astype(np.uint64))


def _places(ptr: np.ndarray) -> np.ndarray:
    """For each row, its place within its graph."""
    return np.arange(ptr[-1]) - ptr[owners(ptr)]


def _row_hashes(ptr: np.ndarray, salts: np.ndarray) -> np.ndarray:
    return _hashes(salts[owners(ptr)], _places(ptr))


def _hide(adjacency: Adjacency, counts: np.ndarray, salts: np.ndarray) -> np.ndarray:
    ptr = adjacency.joined_ptr
    shuffled = np.lexsort((_row_hashes(ptr, salts), owners(ptr)))
    return np.sort(adjacency.joined[shuffled[_places(ptr) < counts[owners(ptr)]]])


def _free_ranks(adjacency: Adjacency, counts: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """One from each of `counts` equal stretches, so that none repeats and none is rejected.

    The stretches start at a random place, which makes every free pair equally likely.
    """
    ptr = offsets(counts)
    graph, place, free = owners(ptr), _places(ptr), np.diff(adjacency.free_ptr)
    length, longer = np.divmod(free[graph], counts[graph])
    within = (_row_hashes(ptr, salts) >> np.uint64(1)).astype(np.int64) % (length + (place < longer))
    start = (salts[graph] >> np.uint64(2)).astype(np.int64)
    return adjacency.free_ptr[graph] + (start + place * length + np.minimum(place, longer) + within) % free[graph]
