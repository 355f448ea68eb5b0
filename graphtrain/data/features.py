"""From raw columns to a network's inputs. What is fitted here is saved with the weights."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from graphtrain.data.cells import typed_columns
from graphtrain.data.chunks import WHERE, named, user_columns, vector_columns
from graphtrain.data.dataset import Dataset, find_column
from graphtrain.data.encoded import Encoded
from graphtrain.data.encoder import Encoder, Scaling, SparseRows, vector_names
from graphtrain.data.graphs import Columns, Graphs
from graphtrain.data.structure import WALKS, degree_columns, with_random_walks
from graphtrain.errors import InputError, counted, listing
from graphtrain.events import log
from graphtrain.models.layers import Widths, edge_inputs
from graphtrain.schema import ModelSpec

Tally = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Features:
    node: Encoder
    degree: Encoder | None
    walks: Encoder | None
    edge: Encoder | None
    weight: Encoder | None
    relation: Encoder | None
    graph: Encoder | None
    graph_columns: list[str]
    # The length of each vector in use: its elements are matched by name, which would miss a longer one.
    vector_lengths: dict[str, int]
    walk_steps: int
    # GCN divides by the square root of each node's summed weights.
    needs_positive_weights: bool

    @classmethod
    def fit(
        cls,
        data: Dataset,
        train: np.ndarray,
        model: ModelSpec,
        continuous: bool,
        graph_columns: list[str],
        categorical: list[str],
    ) -> Self:
        """Fit on the graphs `train`, keeping only what `model` can use."""
        graphs, rows, steps = data.graphs, data.rows[train], model.random_walk_steps
        if steps:
            graphs = with_random_walks(graphs, steps, data.store.folder)
        node_names = graphs.node.names if continuous else list(graphs.node.categories)
        node = Encoder.fit(block.node.select(node_names) for _, block in graphs.blocks(rows))
        edge = Encoder.fit(block.edge for _, block in graphs.blocks(rows))
        if empty := [n for n in (*node_names, *graphs.edge.names) if n not in node.names + edge.names]:
            log.info("Left out, since empty in every training graph: %s", listing(empty))
        node_count, edge_count = (int(sizes.sum()) for sizes in graphs.sizes(rows))
        node, edge = (_without_ids(node, node_count, categorical), _without_ids(edge, edge_count, categorical))
        degree = walks = graph = None
        if not node.names:
            degree = Encoder.fit(degree_columns(block) for _, block in graphs.blocks(rows))
        if steps:
            walks = Encoder.fit(_walk_columns(block) for _, block in graphs.blocks(rows))
        if graph_columns:
            graph = Encoder.fit([_graph_columns(data.table, graph_columns, categorical).take(train)])
        attributes, weight, relation = _edge_encoders(edge, data.source.weight, model)
        used = vector_names([name for part in (node, attributes, relation) if part for name in part.names])
        lengths = {name: length for name, length in _vector_lengths(graphs).items() if name.partition(" ")[2] in used}
        return cls(
            node,
            degree,
            walks,
            attributes,
            weight,
            relation,
            graph,
            graph_columns,
            lengths,
            steps,
            model.layer == "gcn",
        )

    @property
    def widths(self) -> Widths:
        return Widths(
            node=sum(part.width for part in (self.node, self.degree, self.walks) if part),
            edge=self.edge.width if self.edge else 0,
            relations=self.relation.width if self.relation else 0,
            graph=self.graph.width if self.graph else 0,
        )

    @property
    def categorical(self) -> list[str]:
        """The columns that new data must be read as categories."""
        parts = (self.node, self.edge, self.relation, self.graph)
        return [name for part in parts if part for name in part.categories]

    def prepare(self, graphs: Graphs, cache: Path | None) -> Graphs:
        return with_random_walks(graphs, self.walk_steps, cache) if self.walk_steps else graphs

    def graph_attr(self, table: pl.DataFrame, tally: Tally) -> np.ndarray | None:
        if self.graph is None:
            return None
        columns = _graph_columns(table, self.graph_columns, list(self.graph.categories))
        return self.graph.encode(columns, "graph", tally).dense(np.arange(table.height))

    def encode(self, graphs: Graphs, tally: Tally) -> Encoded:
        for name, length in _vector_lengths(graphs).items() if self.vector_lengths else ():
            if self.vector_lengths.get(name, length) != length:
                raise InputError(
                    f"The model was trained on a {name} of {self.vector_lengths[name]} values, but the data's has "
                    f"{length}."
                )
        parts = [self.node.encode(graphs.node, "node", tally)]
        if self.degree:
            parts.append(self.degree.encode(degree_columns(graphs), "node", Counter()))
        if self.walks:
            parts.append(self.walks.encode(_walk_columns(graphs), "node", Counter()))
        starts = np.cumsum([0] + [part.width for part in parts]).tolist()
        slots = np.hstack([part.slots + start for part, start in zip(parts, starts, strict=False)])
        x = SparseRows(slots, np.hstack([part.values for part in parts]), starts[-1])

        edge_attr = self.edge.encode(graphs.edge, "edge", tally) if self.edge else None
        edge_weight = edge_type = None
        if self.weight:
            edge_weight = self.weight.encode(graphs.edge, "edge", tally).values[:, 0]
        if self.relation:
            relation = self.relation.encode(graphs.edge, "edge", tally)
            edge_type = np.where(relation.values[:, 0] > 0, relation.slots[:, 0], -1).astype(np.int64)
        return Encoded(graphs.node_ptr, graphs.edge_ptr, graphs.edges, x, edge_attr, edge_weight, edge_type)

    def unusable(self, graphs: Graphs) -> dict[int, str]:
        """The graphs that this model cannot take, with the reason."""
        if not (self.weight and self.needs_positive_weights):
            return {}
        weights = self.weight.encode(graphs.edge, "edge", Counter()).values[:, 0]
        negative = np.unique(np.searchsorted(graphs.edge_ptr, np.flatnonzero(weights < 0), "right") - 1)
        return dict.fromkeys(negative.tolist(), "it has a negative edge weight, which gcn cannot take")


def report_tally(tally: Tally) -> None:
    for what, level, outcome in (
        ("empty", log.info, "Empty cells, filled with the training mean or with no category"),
        ("unseen", log.warning, "Categories that training did not see, read as no category"),
    ):
        if cells := [f"{counted(n, 'cell')} of {name}" for (kind, name), n in tally.items() if kind == what and n]:
            level("%s: %s", outcome, listing(cells, 6))


def _vector_lengths(graphs: Graphs) -> dict[str, int]:
    """A vector of the nodes and one of the edges may share a name."""
    kinds = {"node": graphs.node, "edge": graphs.edge}
    return {
        f"{kind} {name}": len(elements)
        for kind, columns in kinds.items()
        for name, elements in vector_names(columns.names).items()
    }


def _without_ids(encoder: Encoder, rows: int, categorical: list[str]) -> Encoder:
    ids = [name for name, values in encoder.categories.items() if len(values) > max(100, 0.9 * rows)]
    if ids := [name for name in ids if not named([name], categorical)]:
        log.info(
            "Left out, since nearly every value differs, as ids do (dataset.categorical keeps them): %s", listing(ids)
        )
    return Encoder(encoder.numbers, {k: v for k, v in encoder.categories.items() if k not in ids})


def _walk_columns(graphs: Graphs) -> Columns:
    return Columns.of(len(graphs.node), vector_columns(WALKS, graphs.derived[WALKS]))


def _graph_columns(table: pl.DataFrame, names: list[str], categorical: list[str]) -> Columns:
    found = {name: table[find_column(name, user_columns(table), "dataset.graph_features")] for name in names}
    return typed_columns(pl.DataFrame(found), categorical, table[WHERE])


def _edge_encoders(
    edge: Encoder, weight_name: str | None, model: ModelSpec
) -> tuple[Encoder | None, Encoder | None, Encoder | None]:
    """The encoders of edge_attr, edge_weight and edge_type."""
    accepted = edge_inputs(model)
    attributes = edge if "edge_attr" in accepted and edge.names else None
    weight = relation = None
    if "edge_weight" in accepted and weight_name in edge.numbers:
        weight = Encoder({weight_name: Scaling(0.0, 1.0, edge.numbers[weight_name].fill)}, {})
    if "edge_type" in accepted and edge.categories:
        name = (named(edge.categories, ["edge_type", "relation", "type"]) or list(edge.categories))[0]
        relation = Encoder({}, {name: edge.categories[name]})
    if model.name == "rgcn" and relation is None:
        raise InputError(
            "model=rgcn takes its relations from categorical edge labels, and this data has none"
            f" (edge features: {listing(edge.names)}). Name a column with dataset.categorical, "
            "or choose another model."
        )
    used = [name for part in (attributes, weight, relation) if part for name in part.names]
    if unused := [name for name in edge.names if name not in used]:
        log.info("Edge features unused by %s: %s", model.name, listing(unused, 6))
    return attributes, weight, relation
