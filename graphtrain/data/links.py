"""Hiding edges, drawing pairs that are no edges, and describing a pair by the edges left in view.

Every draw is a hash of a seed and the graph, so it depends on neither the batch nor the worker.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from graphtrain.data.colours import mix
from graphtrain.data.encoder import category_indices
from graphtrain.data.graphs import Graphs, cut, offsets, owners
from graphtrain.data.typed import MOST_RELATIONS, node_types

PAIR_FEATURES = 6
# Two-step walks that are followed at once, which bounds the memory that hubs take.
_WALKS_AT_ONCE = 4_000_000


class Pairs(NamedTuple):
    ends: np.ndarray  # int64 [2, pairs], with nodes counted over all the graphs
    ptr: np.ndarray


class Adjacency:
    """Which nodes are joined, in either direction. A self-loop joins nothing.

    The pairs that could be joined are numbered, graph after graph, in a block for each two types that
    `joinable[source type, target type]` allows. A pair is free if no edge joins it.
    """

    def __init__(self, graphs: Graphs, types: np.ndarray | None = None, joinable: np.ndarray | None = None) -> None:
        self.graphs = graphs
        self._types = np.zeros(len(graphs.node), dtype=np.int64) if types is None else types
        self._joinable = np.ones((1, 1), dtype=bool) if joinable is None else joinable
        count, (first, second) = len(self._joinable), np.nonzero(np.triu(self._joinable | self._joinable.T))
        # A group is the nodes of one type in one graph.
        group = owners(graphs.node_ptr) * count + self._types
        self._by_group, self._sizes = (
            np.argsort(group, kind="stable"),
            np.bincount(group, minlength=len(graphs) * count),
        )
        self._group_ptr = offsets(self._sizes)
        self._low, self._high = ((np.arange(len(graphs))[:, None] * count + own).ravel() for own in (first, second))
        low, high = self._sizes[self._low], self._sizes[self._high]
        self._first = offsets(np.where(self._low == self._high, low * (low - 1) // 2, low * high))

        blocks = np.full((count, count), -1)
        blocks[first, second] = np.arange(len(first))
        places = np.sort(np.argsort(self._by_group)[graphs.global_edges()], axis=1).T
        ends = self._by_group[places]
        (low, high), block = places - self._group_ptr[group[ends]], blocks[*self._types[ends]]
        within = low + np.where(
            group[ends[0]] == group[ends[1]], high * (high - 1) // 2, high * self._sizes[group[ends[0]]]
        )
        is_pair = (block >= 0) & (ends[0] != ends[1])
        self.pair_of_edge = np.where(is_pair, self._first[owners(graphs.edge_ptr) * len(first) + block] + within, -1)
        self.joined = np.unique(self.pair_of_edge[is_pair])
        starts = self._first[np.arange(len(graphs) + 1) * len(first)]
        self.joined_ptr = np.searchsorted(self.joined, starts)
        self.free_ptr = starts - self.joined_ptr

    def ends(self, pairs: np.ndarray) -> np.ndarray:
        """[2, pairs]"""
        block = np.searchsorted(self._first, pairs, side="right") - 1
        within, groups = pairs - self._first[block], np.stack([self._low[block], self._high[block]])
        high = ((1 + np.sqrt(1 + 8.0 * within)) / 2).astype(np.int64)
        # The root of a large number may be rounded across a whole one.
        high += (within >= high * (high + 1) // 2).astype(np.int64) - (within < high * (high - 1) // 2)
        in_triangle, in_rectangle = (
            [within - high * (high - 1) // 2, high],
            np.divmod(within, self._sizes[groups[0]])[::-1],
        )
        return self._by_group[self._group_ptr[groups] + np.where(groups[0] == groups[1], in_triangle, in_rectangle)]

    def may_point(self, ends: np.ndarray) -> np.ndarray:
        """Whether the types allow an edge from the first end to the second."""
        return self._joinable[*self._types[ends]]

    def free(self, ranks: np.ndarray) -> np.ndarray:
        """The ends of the free pairs that have these ranks among all free pairs."""
        return self.ends(ranks + np.searchsorted(self.joined - np.arange(len(self.joined)), ranks, side="right"))

    def all_free(self, at_once: int) -> Iterator[np.ndarray]:
        for start in range(0, self.free_ptr[-1], at_once):
            yield self.free(np.arange(start, min(start + at_once, self.free_ptr[-1])))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        edges, count = self.graphs.global_edges(), len(self.graphs.node)
        ends = edges[edges[:, 0] != edges[:, 1]].T
        return sparse.csr_array((np.ones(ends.size), (ends.ravel(), ends[::-1].ravel())), shape=(count, count)).sign()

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
    # The node types that training saw joined, source first. None if nodes have no types.
    joinable: list[tuple[str, str]] | None = None

    def adjacency(self, graphs: Graphs) -> Adjacency:
        if self.joinable is None:
            return Adjacency(graphs)
        known = sorted({name for pair in self.joinable for name in pair})
        # The last row and column serve the types that nothing may join.
        joinable = np.zeros((len(known) + 1,) * 2, dtype=bool)
        for source, target in self.joinable:
            joinable[known.index(source), known.index(target)] = True
        names, codes = node_types(graphs)
        return Adjacency(graphs, (category_indices(names, known) % len(joinable))[codes], joinable)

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
        adjacency = self.adjacency(graphs)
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
            is_right = np.where(
                is_hidden, np.isin(scale @ ends, graphs.global_edges() @ scale), adjacency.may_point(ends)
            )
            ends = np.where(is_right, ends, ends[::-1])
        return visible, Pairs(ends, ptr)


def joined_types(blocks: Iterable[Graphs]) -> list[tuple[str, str]] | None:
    found: set[tuple[str, str]] = set()
    for graphs in blocks:
        names, codes = node_types(graphs)
        if not 1 < len(names) <= MOST_RELATIONS:
            return None
        edges = graphs.global_edges()
        found.update((names[a], names[b]) for a, b in np.unique(codes[edges[edges[:, 0] != edges[:, 1]]], axis=0))
    return sorted(found)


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
