"""PyG batches, assembled with array operations instead of a loop over graphs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from graphtrain.data.chunks import PROBLEM
from graphtrain.data.dataset import Dataset, problem_lines
from graphtrain.data.encoded import spill
from graphtrain.data.features import Features, Tally, report_tally
from graphtrain.data.graphs import Graphs, gather_rows, offsets, owners
from graphtrain.errors import InputError, suggest
from graphtrain.schema import TrainSpec

# Encoded graphs up to this size stay in memory; larger sets are read through a memory map.
RESIDENT_BYTES = 256 * 2**20
# `Batch()` inspects signatures on every call to find this class.
_DataBatch: Any = type(Batch())


class GraphDataset(torch.utils.data.Dataset[Data]):
    """The graphs `rows` of `graphs`, encoded by `features`."""

    def __init__(
        self,
        graphs: Graphs,
        rows: np.ndarray,
        table: pl.DataFrame,
        features: Features,
        targets: np.ndarray | None = None,
    ) -> None:
        self.graphs, self.rows, self.features, self.targets = graphs, rows, features, targets
        self.node_counts, self.edge_counts = graphs.sizes(rows)
        self.tally: Tally = Counter()
        self.graph_attr = features.graph_attr(table, self.tally)
        node_columns = len(graphs.node.names) + features.walk_steps + 2
        cells = self.node_counts.sum() * node_columns + self.edge_counts.sum() * (len(graphs.edge.names) + 1)
        self.encoded_bytes = 8 * int(cells)
        if self.encoded_bytes <= RESIDENT_BYTES:
            encoded = features.encode(graphs.take(rows), self.tally)
        else:
            pieces = (features.encode(block, self.tally) for _, block in graphs.blocks(rows))
            encoded = spill(pieces, offsets(self.node_counts), offsets(self.edge_counts))
        self.encoded = replace(encoded, graph_attr=self.graph_attr)

    @classmethod
    def of(cls, data: Dataset, features: Features) -> Self:
        graphs = features.prepare(data.graphs, data.store.folder)
        for part, block in graphs.blocks(data.rows) if features.weight else ():
            if problems := features.unusable(block):
                rejected = data.table[np.searchsorted(data.rows, part[list(problems)])]
                raise InputError(
                    f"{problem_lines(rejected.with_columns(pl.Series(PROBLEM, problems.values()))).strip()}\n"
                    "Choose model=graphconv, gine or gat, which take negative weights, or leave the weights "
                    f"out with dataset.ignore=[{data.source.weight}]."
                )
        dataset = cls(graphs, data.rows, data.table, features, data.targets)
        report_tally(dataset.tally)
        return dataset

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Data:
        return self.batch(np.array([index])).get_example(0)

    def __getitems__(self, indices: Sequence[int]) -> np.ndarray:
        # torch hands this to the loader's collate function, which builds the batch in one go.
        return np.asarray(indices)

    def batch(self, indices: np.ndarray, follow_batch: Sequence[str] = (), exclude_keys: Sequence[str] = ()) -> Batch:
        """The same as `Batch.from_data_list` on the graphs `indices`."""
        encoded, located = self.encoded, indices
        nodes, node_ptr = gather_rows(encoded.node_ptr, located)
        edges, edge_ptr = gather_rows(encoded.edge_ptr, located)
        graph_ptr = np.arange(len(indices) + 1)
        edge_index = np.empty((2, len(edges)), dtype=np.int64)
        np.add(encoded.edges.take(edges, axis=0).T, np.repeat(node_ptr[:-1], np.diff(edge_ptr)), out=edge_index)

        fields = {"x": (encoded.x.dense(nodes), node_ptr), "edge_index": (edge_index, edge_ptr)}
        if encoded.edge_attr is not None:
            fields["edge_attr"] = encoded.edge_attr.dense(edges), edge_ptr
        if encoded.edge_weight is not None:
            fields["edge_weight"] = encoded.edge_weight[edges], edge_ptr
        if encoded.edge_type is not None:
            fields["edge_type"] = encoded.edge_type[edges], edge_ptr
        if encoded.graph_attr is not None:
            fields["graph_attr"] = encoded.graph_attr[located], graph_ptr
        if self.targets is not None:
            fields["y"] = self.targets[indices], graph_ptr
        for name in (*follow_batch, *exclude_keys):
            if name not in fields:
                raise InputError(f"A batch has no field '{name}'. {suggest(name, fields)}")

        arrays, slices, increments = {}, {}, {}
        no_increment = torch.zeros(len(indices), dtype=torch.long)
        for name, (values, ptr) in fields.items():
            if name in exclude_keys:
                continue
            arrays[name], slices[name] = values, torch.from_numpy(ptr)
            increments[name] = torch.from_numpy(node_ptr[:-1]) if name == "edge_index" else no_increment
            if name in follow_batch:
                arrays[f"{name}_batch"], arrays[f"{name}_ptr"] = owners(ptr), ptr
        arrays["batch"], arrays["ptr"] = owners(node_ptr), node_ptr

        batch = _DataBatch.__new__(_DataBatch)
        Data.__init__(batch)
        batch._store._mapping.update({name: torch.from_numpy(values) for name, values in arrays.items()})
        batch._store.__dict__.update(_num_graphs=len(indices), _slice_dict=slices, _inc_dict=increments)
        return batch


class PackedLoader(DataLoader):
    """A PyG DataLoader over a GraphDataset. `batches` yields the indices of each batch."""

    def __init__(self, dataset: GraphDataset, batches: Iterable[np.ndarray], **options: Any) -> None:
        # With a generator of its own, starting workers draws nothing from the one dropout uses.
        super().__init__(dataset, batch_sampler=batches, generator=torch.Generator(), **options)
        self.collate_fn = self._assemble

    def _assemble(self, indices: np.ndarray) -> Batch:
        return self.dataset.batch(indices, self.follow_batch or (), self.exclude_keys or ())


def in_batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def in_budgets(indices: np.ndarray, data: GraphDataset, nodes: int | None, edges: int | None) -> list[np.ndarray]:
    """Batches as large as the budgets allow. A graph beyond a budget is a batch by itself."""
    sums = [
        (offsets(counts[indices]), most)
        for counts, most in ((data.node_counts, nodes), (data.edge_counts, edges))
        if most
    ]
    batches, start = [], 0
    while start < len(indices):
        fits = min(int(np.searchsorted(ptr, ptr[start] + most, side="right")) - 1 for ptr, most in sums)
        batches.append(indices[start : max(fits, start + 1)])
        start += len(batches[-1])
    return batches


def make_batches(indices: np.ndarray, data: GraphDataset, spec: TrainSpec) -> list[np.ndarray]:
    if spec.batch_nodes or spec.batch_edges:
        return in_budgets(indices, data, spec.batch_nodes, spec.batch_edges)
    return in_batches(indices, int(spec.batch_size))


def epoch_order(train: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """The order depends on nothing but the seed and the epoch, so a resumed run repeats it."""
    return np.random.default_rng([seed, epoch]).permutation(train)
