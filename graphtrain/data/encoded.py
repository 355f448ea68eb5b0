"""Graphs as a network reads them, in memory or in a memory-mapped file."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np

from graphtrain.data.encoder import SparseRows
from graphtrain.data.graphs import gather_rows
from graphtrain.files import cache_folder, writing

_OF_NODES = ("x", "node_type")
_OF_EDGES = ("edges", "edge_attr", "edge_weight", "edge_type")


@dataclass(frozen=True)
class Encoded:
    """An input that the network does not use is None."""

    node_ptr: np.ndarray
    edge_ptr: np.ndarray
    edges: np.ndarray
    x: SparseRows
    edge_attr: SparseRows | None = None
    edge_weight: np.ndarray | None = None
    # Types are -1 where training did not see them.
    edge_type: np.ndarray | None = None
    node_type: np.ndarray | None = None
    graph_attr: np.ndarray | None = None

    def take(self, indices: np.ndarray) -> Self:
        (nodes, node_ptr), (edges, edge_ptr) = gather_rows(self.node_ptr, indices), gather_rows(self.edge_ptr, indices)
        taken = self._with_arrays(
            lambda name, array: array.take(nodes if name.startswith(_OF_NODES) else edges, axis=0)
        )
        graph_attr = None if self.graph_attr is None else self.graph_attr[indices]
        return replace(taken, node_ptr=node_ptr, edge_ptr=edge_ptr, graph_attr=graph_attr)

    def _with_arrays(self, change: Callable[[str, np.ndarray], np.ndarray]) -> Self:
        """With `change` applied to each array that has a row for each node or edge."""
        changed: dict = {}
        for name in (*_OF_NODES, *_OF_EDGES):
            value = getattr(self, name)
            if isinstance(value, SparseRows):
                slots, values = change(f"{name}.slots", value.slots), change(f"{name}.values", value.values)
                changed[name] = SparseRows(slots, values, value.width)
            elif value is not None:
                changed[name] = change(name, value)
        return replace(self, **changed)


def spill(pieces: Iterable[Encoded], node_ptr: np.ndarray, edge_ptr: np.ndarray) -> Encoded:
    """The pieces joined in files that have no name, and so go with the process however it ends."""
    folder = cache_folder("scratch")
    files: dict[str, IO[bytes]] = {}
    with writing(folder), ExitStack() as stack:

        def append(name: str, array: np.ndarray) -> np.ndarray:
            if name not in files:
                files[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            files[name].write(array.tobytes())
            return array

        def mapped(name: str, last: np.ndarray) -> np.ndarray:
            shape = (int((node_ptr if name.startswith(_OF_NODES) else edge_ptr)[-1]), *last.shape[1:])
            files[name].flush()
            return (
                np.empty(shape, last.dtype)
                if 0 in shape
                else np.asarray(np.memmap(files[name], last.dtype, "r", 0, shape))
            )

        for piece in pieces:
            piece._with_arrays(append)
        return replace(piece._with_arrays(mapped), node_ptr=node_ptr, edge_ptr=edge_ptr)
