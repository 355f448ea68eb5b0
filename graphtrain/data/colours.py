"""Weisfeiler-Lehman refinement over packed graphs, with 64-bit hashes as colours."""

from collections.abc import Iterator

import numpy as np

from graphtrain.data.derived import derived_array
from graphtrain.data.graphs import Columns, Graphs, owners
from graphtrain.data.store import Store

_HASH_ROUNDS = 5


def mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def row_hashes(columns: Columns) -> np.ndarray:
    hashes = np.zeros(len(columns), dtype=np.uint64)
    for column in (*(columns.numbers + np.float32(0)).view(np.uint32).T, *columns.codes.view(np.uint32).T):
        hashes = mix(hashes + column)
    return hashes


def refine(graphs: Graphs, colours: np.ndarray, edge_colours: np.ndarray | None, rounds: int) -> Iterator[np.ndarray]:
    """Each node's colour at the start and after each round."""
    start, end = graphs.global_edges().T
    yield colours
    for _ in range(rounds):
        # A sum of hashes is a hash of the multiset of neighbours.
        heard = np.zeros_like(colours)
        np.add.at(heard, end, mix(colours[start] if edge_colours is None else mix(colours)[start] ^ edge_colours))
        colours = mix(colours * np.uint64(3) + mix(heard))
        yield colours


def graph_hashes(store: Store) -> np.ndarray:
    """Equal for graphs that refinement cannot tell apart, features included."""
    graphs = store.content.graphs

    def fill(hashes: np.ndarray) -> None:
        for part, block in graphs.blocks(np.arange(len(graphs))):
            *_, colours = refine(block, row_hashes(block.node), row_hashes(block.edge), _HASH_ROUNDS)
            np.add.at(hashes, part[owners(block.node_ptr)], colours)

    return derived_array(store.folder / "hashes.npy", (len(graphs),), np.uint64, fill)
