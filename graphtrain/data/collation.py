"""The objects that `Batch.from_data_list` makes, built from arrays that are joined already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData

from graphtrain.data.encoded import Encoded
from graphtrain.data.encoder import SparseRows
from graphtrain.data.graphs import gather_rows, offsets, owners
from graphtrain.errors import InputError, suggest
from graphtrain.models.layers import Widths

# `Batch()` inspects signatures on every call to find these classes.
_DataBatch: Any = type(Batch())
_HeteroBatch: Any = type(Batch(_base_cls=HeteroData))


class Field(NamedTuple):
    values: np.ndarray
    # Where each graph's part starts.
    ptr: np.ndarray
    # For node indices: what was added to each graph's.
    increments: np.ndarray | None = None


Fields = dict[str, Field]


@dataclass(frozen=True)
class Collation:
    """Joins the graphs `indices` of `encoded`. `extra` has the fields of whole graphs and of pairs."""

    encoded: Encoded
    indices: np.ndarray
    extra: Fields
    follow_batch: Sequence[str] = ()
    exclude_keys: Sequence[str] = ()

    def plain(self) -> Batch:
        encoded = self.encoded
        nodes, node_ptr, edges, edge_ptr, edge_index = self._rows()
        fields = {
            "x": Field(encoded.x.dense(nodes), node_ptr),
            "edge_index": Field(edge_index, edge_ptr, node_ptr[:-1]),
        }
        if encoded.edge_attr is not None:
            fields["edge_attr"] = Field(encoded.edge_attr.dense(edges), edge_ptr)
        if encoded.edge_weight is not None:
            fields["edge_weight"] = Field(encoded.edge_weight[edges], edge_ptr)
        if encoded.edge_type is not None:
            fields["edge_type"] = Field(encoded.edge_type[edges], edge_ptr)
        fields |= self.extra
        self._check_names(list(fields))

        batch = _DataBatch.__new__(_DataBatch)
        Data.__init__(batch)
        slices, increments = self._fill(batch._store, fields)
        batch._store.__dict__.update(_num_graphs=len(self.indices), _slice_dict=slices, _inc_dict=increments)
        return batch

    def typed(self, widths: Widths) -> Batch:
        """Every graph has every type, if need be empty: PyG would drop or misplace a missing one."""
        encoded = self.encoded
        assert encoded.node_type is not None and encoded.edge_type is not None
        nodes, node_ptr, edges, edge_ptr, edge_index = self._rows()
        stores: dict[Any, Fields] = {}
        places = np.empty(len(nodes), dtype=np.int64)
        for (name, width), (rows, ptr) in zip(
            widths.types.items(), _by_type(encoded.node_type[nodes], node_ptr, len(widths.types)), strict=True
        ):
            places[rows] = np.arange(len(rows))
            stores[name] = {"x": Field(_dense(encoded.x, nodes[rows], width), ptr)}
        for relation, (rows, ptr) in zip(
            widths.typed_edges, _by_type(encoded.edge_type[edges], edge_ptr, len(widths.typed_edges)), strict=True
        ):
            starts = np.stack([stores[name]["x"].ptr[:-1] for name in relation.key[::2]], axis=1)
            stores[relation.key] = {"edge_index": Field(places[edge_index[:, rows]], ptr, starts[:, :, None])}
            if relation.width and encoded.edge_attr is not None:
                stores[relation.key]["edge_attr"] = Field(_dense(encoded.edge_attr, edges[rows], relation.width), ptr)
        self._check_names([name for fields in (*stores.values(), self.extra) for name in fields])

        batch = _HeteroBatch.__new__(_HeteroBatch)
        HeteroData.__init__(batch)
        slices, increments = self._fill(batch._global_store, self.extra)
        for key, fields in stores.items():
            store = batch.get_node_store(key) if isinstance(key, str) else batch.get_edge_store(*key)
            slices[key], increments[key] = self._fill(store, fields)
        batch._num_graphs, batch._slice_dict, batch._inc_dict = len(self.indices), slices, increments
        return batch

    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        nodes, node_ptr = gather_rows(self.encoded.node_ptr, self.indices)
        edges, edge_ptr = gather_rows(self.encoded.edge_ptr, self.indices)
        edge_index = np.empty((2, len(edges)), dtype=np.int64)
        np.add(self.encoded.edges.take(edges, axis=0).T, np.repeat(node_ptr[:-1], np.diff(edge_ptr)), out=edge_index)
        return nodes, node_ptr, edges, edge_ptr, edge_index

    def _check_names(self, known: list[str]) -> None:
        for name in (*self.follow_batch, *self.exclude_keys):
            if name not in known:
                raise InputError(f"A batch has no field '{name}'. {suggest(name, known)}")

    def _fill(self, store: Any, fields: Fields) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Return the slices and increments with which PyG takes the batch apart again."""
        arrays, slices, increments = {}, {}, {}
        no_increment = torch.zeros(len(self.indices), dtype=torch.long)
        for name, (values, ptr, added) in fields.items():
            if name in self.exclude_keys:
                continue
            arrays[name], slices[name] = values, torch.from_numpy(ptr)
            increments[name] = no_increment if added is None else torch.from_numpy(added)
            if name in self.follow_batch:
                arrays[f"{name}_batch"], arrays[f"{name}_ptr"] = owners(ptr), ptr
        if "x" in fields:
            arrays["batch"], arrays["ptr"] = owners(fields["x"].ptr), fields["x"].ptr
        store._mapping.update({name: torch.from_numpy(values) for name, values in arrays.items()})
        return slices, increments


def _by_type(types: np.ndarray, ptr: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each type: its rows, and where each graph's start among them."""
    graph_of, members = owners(ptr), (np.flatnonzero(types == i) for i in range(count))
    return [(rows, offsets(np.bincount(graph_of[rows], minlength=len(ptr) - 1))) for rows in members]


def _dense(sparse: SparseRows, rows: np.ndarray, width: int) -> np.ndarray:
    return sparse._replace(width=width).dense(rows)
