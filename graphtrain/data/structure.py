"""Node features that come from the edges alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from graphtrain.data.derived import derived_array
from graphtrain.data.graphs import Columns, Graphs, cut, gather_rows, owners
from graphtrain.events import progress

WALKS = "random_walk"
# Exact up to 16, then bins that widen by half an octave.
_DEGREE_BINS = np.concatenate([np.arange(16), np.round(16 * 2 ** (np.arange(54) / 2))]).astype(np.int64)
_STARTS_AT_ONCE = 64


def degree_columns(graphs: Graphs) -> Columns:
    """A bin and a logarithm: the logarithm still speaks for a degree that training never saw."""
    degrees = graphs.degrees()
    places, codes = np.unique(np.searchsorted(_DEGREE_BINS, degrees, side="right") - 1, return_inverse=True)
    bins = {"degree": list(map(str, _DEGREE_BINS[places]))}
    return Columns(np.log1p(degrees).astype(np.float32)[:, None], ["log_degree"], codes.astype(np.int32)[:, None], bins)


def with_random_walks(graphs: Graphs, steps: int, cache: Path | None) -> Graphs:
    """With each node's chance of being back after 1 to `steps` steps, kept in `cache` if given."""
    shape = (len(graphs.node), steps)
    if cache is None:
        walks = np.empty(shape, dtype=np.float32)
        _fill_walks(graphs, walks)
    else:
        walks = derived_array(cache / f"{WALKS}_{steps}.npy", shape, np.float32, partial(_fill_walks, graphs))
    return replace(graphs, derived={WALKS: walks})


def _fill_walks(graphs: Graphs, walks: np.ndarray) -> None:
    sizes = np.diff(graphs.node_ptr)
    by_size = np.argsort(sizes, kind="stable")
    parts = cut(by_size, sizes[by_size], 5_000)
    for done, part in enumerate(parts):
        if len(parts) > 20:
            progress("Random walks", done, len(parts))
        rows, _ = gather_rows(graphs.node_ptr, part)
        walks[rows] = _return_chances(graphs.take(part), walks.shape[1])


def _return_chances(graphs: Graphs, steps: int) -> np.ndarray:
    count = len(graphs.node)
    start, end = graphs.global_edges().T
    chance = 1 / np.bincount(start, minlength=count)[start]
    step = sparse.csr_array((chance, (start, end)), shape=(count, count))
    local = np.arange(count) - graphs.node_ptr[owners(graphs.node_ptr)]
    chances = np.empty((count, steps))
    # Graphs do not touch, so one column can follow a walk in each of them at once.
    for first in range(0, local.max() + 1, _STARTS_AT_ONCE):
        nodes = np.flatnonzero((local >= first) & (local < first + _STARTS_AT_ONCE))
        columns = local[nodes] - first
        state = np.zeros((count, columns.max() + 1))
        state[nodes, columns] = 1
        for k in range(steps):
            state = step @ state
            chances[nodes, k] = state[nodes, columns]
    return chances
