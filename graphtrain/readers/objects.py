"""Graphs that are Python objects: a PyG dataset, Data or HeteroData objects, or NetworkX graphs."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import networkx as nx
import torch
from torch_geometric.data import Batch, Data, HeteroData

from graphtrain.data.chunks import WHERE, Chunk, Source
from graphtrain.errors import InputError
from graphtrain.files import cache_folder
from graphtrain.models.layers import import_class
from graphtrain.readers import graph_files, records, typed_objects
from graphtrain.schema import ReadOptions

_KINDS = (Data, HeteroData, nx.Graph)


def read(graphs: Any, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    if isinstance(graphs, Batch):
        graphs = graphs.to_data_list()
    if isinstance(graphs, _KINDS):
        graphs = [graphs]
    try:
        rest = iter(graphs)
    except TypeError:
        rest = iter([graphs])
    first = next(rest, None)
    if first is None:
        raise InputError("The list of graphs is empty.")
    if not isinstance(first, _KINDS):
        raise InputError(
            "Graphs must be a path, a name, PyG Data or HeteroData objects or NetworkX graphs, not "
            f"{type(first).__name__}."
        )
    items = _alike(chain([first], rest), next(kind for kind in _KINDS if isinstance(first, kind)))
    if isinstance(first, HeteroData):
        return typed_objects.pack((where, _typed_fields(data)) for where, data in items)
    if isinstance(first, Data):
        # As in PyG, where integer features index an embedding.
        return records.pack(
            ((where, _fields(data)) for where, data in items), Source("PyG"), integers_are_categories=True
        )
    return graph_files.pack((({WHERE: where}, graph) for where, graph in items), "NetworkX", options, scratch)


def _alike(graphs: Iterable[Any], kind: type) -> Iterator[tuple[str, Any]]:
    for position, graph in enumerate(graphs):
        yield (
            f"item {position}",
            graph if isinstance(graph, kind) else f"it is a {type(graph).__name__}, not a {kind.__name__}",
        )


def _fields(data: Any) -> dict[str, Any] | str:
    if isinstance(data, str):
        return data
    return _sparse_problem(data) or _plain_fields(data)


def _typed_fields(data: Any) -> typed_objects.Typed | str:
    if isinstance(data, str):
        return data
    nodes, edges = (
        {key: _plain_fields(store) for key, store in items} for items in (data.node_items(), data.edge_items())
    )
    return _sparse_problem(data) or (_plain_fields(data.stores[0]), nodes, edges)


def _sparse_problem(data: Any) -> str | None:
    is_sparse = "adj_t" in data and "edge_index" not in data
    return "it has adj_t in place of edge_index; leave out the ToSparseTensor transform" if is_sparse else None


def _plain_fields(store: Any) -> dict[str, Any]:
    return {name: _plain(value) for name, value in store.to_dict().items()}


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dense = value.detach().cpu().to_dense()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()


def build_pyg_dataset(path: str, args: dict[str, Any]) -> Any:
    cls = import_class(path, "dataset.pyg_class")
    if "root" in inspect.signature(cls).parameters:
        args = {"root": str(cache_folder("pyg") / cls.__name__)} | args
    try:
        return cls(**args)
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"Cannot build {path} from dataset.args: {error}") from error
