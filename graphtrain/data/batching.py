"""PyG batches, assembled with array operations instead of a loop over graphs.

Building a batch must not call polars, whose threads hang in a forked worker.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from graphtrain.data.chunks import PROBLEM
from graphtrain.data.collation import Collation, Field, Fields
from graphtrain.data.dataset import Dataset, problem_lines
from graphtrain.data.encoded import spill
from graphtrain.data.encoder import Tally
from graphtrain.data.features import Features, report_tally
from graphtrain.data.graphs import BLOCK_SIZE, Graphs, cut, offsets, owners
from graphtrain.data.links import Adjacency, Links, Pairs
from graphtrain.data.sides import SideInputs
from graphtrain.errors import InputError, counted
from graphtrain.events import log
from graphtrain.schema import TrainSpec
from graphtrain.tasks import Task

# Encoded graphs up to this size stay in memory; larger sets are read through a memory map.
RESIDENT_BYTES = 256 * 2**20


class Draw(NamedTuple):
    """The graphs of a training batch, and the seed of what is drawn afresh for them in each epoch."""

    indices: np.ndarray
    epoch_seed: int | None = None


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
        self.sides = SideInputs(table, features.text, features.image, self.tally)
        node_columns = len(graphs.node.names) + features.walk_steps + 2
        cells = self.node_counts.sum() * node_columns + self.edge_counts.sum() * (len(graphs.edge.names) + 1)
        self.encoded_bytes = 8 * int(cells)
        if self.encoded_bytes <= RESIDENT_BYTES:
            encoded = features.encode(graphs.take(rows), self.tally)
        else:
            pieces = (features.encode(block, self.tally) for _, block in graphs.blocks(rows))
            encoded = spill(pieces, offsets(self.node_counts), offsets(self.edge_counts))
        self.encoded = replace(encoded, graph_attr=self.graph_attr)

    @staticmethod
    def of(data: Dataset, features: Features) -> "GraphDataset":
        graphs = features.prepare(data.graphs, data.store.folder)
        for part, block in graphs.blocks(data.rows) if features.weight else ():
            if problems := features.unusable(block):
                rejected = data.table[np.searchsorted(data.rows, part[list(problems)])]
                raise InputError(
                    f"{problem_lines(rejected.with_columns(pl.Series(PROBLEM, problems.values()))).strip()}\n"
                    "Choose model=graphconv, gine or gat, which take negative weights, or leave the weights "
                    f"out with dataset.ignore=[{data.source.weight}]."
                )
        if features.links:
            dataset: GraphDataset = LinkDataset(graphs, data.rows, data.table, features, features.links)
        else:
            dataset = GraphDataset(graphs, data.rows, data.table, features, data.targets)
        dataset.sides.cache = data.store.folder
        report_tally(dataset.tally)
        return dataset

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Data:
        return self.batch(np.array([index])).get_example(0)

    def __getitems__(self, wanted: Sequence[int] | Draw) -> Draw:
        # torch hands this to the loader's collate function, which builds the batch in one go.
        return wanted if isinstance(wanted, Draw) else Draw(np.asarray(wanted))

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        """One for each row of the network's output."""
        assert self.targets is not None
        return self.targets[indices]

    def loss_weights(self, task: Task) -> np.ndarray:
        """What each graph weighs in the loss."""
        return task.target_weights(self.targets_of(np.arange(len(self))))

    def batch(
        self,
        indices: np.ndarray,
        follow_batch: Sequence[str] = (),
        exclude_keys: Sequence[str] = (),
        epoch_seed: int | None = None,
    ) -> Batch:
        """The same as `Batch.from_data_list` on the graphs `indices`."""
        collation = Collation(self.encoded, indices, self._graph_fields(indices), follow_batch, exclude_keys)
        return collation.typed(self.features.widths) if self.features.types else collation.plain()

    def _graph_fields(self, indices: np.ndarray) -> Fields:
        whole = {"graph_attr": self.graph_attr, "y": self.targets}
        arrays = {name: values[indices] for name, values in whole.items() if values is not None}
        ptr = np.arange(len(indices) + 1)
        return {name: Field(values, ptr) for name, values in (arrays | self.sides.arrays(indices)).items()}


class LinkDataset(GraphDataset):
    """A batch has pairs to score. All that the network sees is computed after their edges are hidden."""

    def __init__(self, graphs: Graphs, rows: np.ndarray, table: pl.DataFrame, features: Features, links: Links) -> None:
        super().__init__(graphs, rows, table, features)
        self.links = links
        self.hidden = np.concatenate([links.hidden_counts(links.adjacency(block)) for _, block in graphs.blocks(rows)])
        if idle := int((self.hidden == 0).sum()):
            log.info("No pairs to score: %s with no edge to hide or no pair left to join", counted(idle, "graph"))

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        return self.links.labels(self.hidden[indices])

    def loss_weights(self, task: Task) -> np.ndarray:
        return (self.hidden * (1 + self.links.negatives)).astype(np.float32)

    def batch(
        self,
        indices: np.ndarray,
        follow_batch: Sequence[str] = (),
        exclude_keys: Sequence[str] = (),
        epoch_seed: int | None = None,
    ) -> Batch:
        visible, (ends, ptr) = self._draw(indices, epoch_seed)
        encoded = self.features.encode(self.features.prepare(visible, None), Counter())
        fields = self._graph_fields(indices) | {
            "edge_label_index": Field(ends, ptr, visible.node_ptr[:-1]),
            "edge_label": Field(self.targets_of(indices), ptr),
        }
        if self.links.pair_features:
            fields["pair_attr"] = Field(Adjacency(visible).features(ends), ptr)
        return Collation(
            encoded, np.arange(len(indices)), fields, [*follow_batch, "edge_label_index"], exclude_keys
        ).plain()

    def scored_pairs(self, indices: np.ndarray) -> pl.DataFrame:
        """Each pair's graph, its ends counted over the whole store, and their common neighbours."""
        pieces = []
        for part in cut(indices, self.node_counts[indices] + self.edge_counts[indices], BLOCK_SIZE):
            visible, (ends, ptr) = self._draw(part, None)
            source, target = ends + (self.graphs.node_ptr[self.rows[part]] - visible.node_ptr[:-1])[owners(ptr)]
            shared = Adjacency(visible).common_neighbours(ends)
            pieces.append(
                pl.DataFrame(
                    {"graph": part[owners(ptr)], "source": source, "target": target, "common_neighbours": shared}
                )
            )
        return pl.concat(pieces)

    def _draw(self, indices: np.ndarray, epoch_seed: int | None) -> tuple[Graphs, Pairs]:
        return self.links.draw(self.graphs.take(self.rows[indices]), self.rows[indices], epoch_seed)


class PackedLoader(DataLoader):
    """A PyG DataLoader over a GraphDataset. `batches` yields the indices of each batch."""

    def __init__(
        self, dataset: GraphDataset, batches: Iterable[np.ndarray | Draw], seed: int = 0, **options: Any
    ) -> None:
        # This seeds the workers, and draws nothing from the generator that dropout uses.
        super().__init__(dataset, batch_sampler=batches, generator=torch.Generator().manual_seed(seed), **options)
        self.collate_fn = self._assemble

    def _assemble(self, draw: Draw) -> Batch:
        return self.dataset.batch(draw.indices, self.follow_batch or (), self.exclude_keys or (), draw.epoch_seed)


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
