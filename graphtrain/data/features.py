"""From raw columns to a network's inputs. What is fitted here is saved with the weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from graphtrain.data.cells import typed_columns
from graphtrain.data.chunks import EDGE_TYPE, WHERE, find_column, named, user_columns, vector_columns
from graphtrain.data.dataset import Dataset
from graphtrain.data.encoded import Encoded
from graphtrain.data.encoder import Encoder, EncoderFit, Scaling, SparseRows, Tally, side_by_side, vector_names
from graphtrain.data.graphs import Columns, Graphs
from graphtrain.data.images import ImageInput
from graphtrain.data.leaks import structural_columns
from graphtrain.data.links import PAIR_FEATURES, Links
from graphtrain.data.structure import WALKS, degree_columns, with_random_walks
from graphtrain.data.texts import TextInput
from graphtrain.data.typed import Types, interleaved
from graphtrain.errors import InputError, counted, listing
from graphtrain.events import log
from graphtrain.models.layers import PairInputs, Side, TypedEdges, Widths, edge_inputs
from graphtrain.schema import DatasetSpec, ModelSpec

_NOTHING = Encoder({}, {})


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
    # With types, `node` is empty, and `degree` serves the types that have no features.
    types: Types | None = None
    links: Links | None = None
    text: TextInput | None = None
    image: ImageInput | None = None

    @classmethod
    def fit(cls, data: Dataset, train: np.ndarray, model: ModelSpec, continuous: bool, spec: DatasetSpec) -> Self:
        """Fit on the graphs `train`, keeping only what `model` can use."""
        graphs, rows, steps = data.graphs, data.rows[train], model.random_walk_steps
        if steps:
            graphs = with_random_walks(graphs, steps, data.store.folder)
        leaks = structural_columns(data, next(graphs.blocks(rows))[1], spec.categorical) if data.task.of_pairs else []
        node_names = [
            name for name in (graphs.node.names if continuous else graphs.node.categories) if name not in leaks
        ]
        edge_names = [name for name in graphs.edge.names if name not in leaks]

        def blocks() -> Iterator[Graphs]:
            for _, block in graphs.blocks(rows):
                yield replace(block, node=block.node.select(node_names), edge=block.edge.select(edge_names))

        types = attributes = weight = relation = degree = walks = graph = None
        if model.name == "hetero":
            node, types = _NOTHING, Types.fit(blocks(), spec.categorical)
        else:
            node, edge = _plain_encoders(blocks(), spec.categorical)
            attributes, weight, relation = _edge_encoders(edge, data.source.weight, model)
        if not all(part.names for part in (types.nodes.values() if types else [node])):
            degree = Encoder.fit(map(degree_columns, blocks()))
        if steps:
            walks = Encoder.fit(map(_walk_columns, blocks()))
        if spec.graph_features:
            graph = Encoder.fit([_graph_columns(data.table, spec.graph_features, spec.categorical).take(train)])
        parts = types.encoders if types else (node, attributes, relation)
        used = vector_names([name for part in parts if part for name in part.names])
        lengths = {name: length for name, length in _vector_lengths(graphs).items() if name.partition(" ")[2] in used}
        is_gcn = model.layer == "gcn"
        return cls(
            node, degree, walks, attributes, weight, relation, graph, spec.graph_features, lengths, steps, is_gcn, types
        )

    @property
    def widths(self) -> Widths:
        types, links = self.types, self.links
        sides = {"text": Side(self.text.backbone, self.text.vocabulary_size)} if self.text else {}
        return Widths(
            node=self._node_width(self.node),
            edge=self.edge.width if self.edge else 0,
            relations=self.relation.width if self.relation else 0,
            graph=self.graph.width if self.graph else 0,
            types={name: self._node_width(own) for name, own in types.nodes.items()} if types else {},
            typed_edges=tuple(
                TypedEdges((r.source, r.name, r.target), r.features.width, r.lacks_reverse)
                for r in (types.relations if types else ())
            ),
            pairs=PairInputs(PAIR_FEATURES * links.pair_features, links.directed) if links else None,
            sides=sides | ({"image": Side(self.image.backbone)} if self.image else {}),
        )

    def _node_width(self, own: Encoder) -> int:
        return sum(part.width for part in (own if own.names else self.degree, self.walks) if part)

    @property
    def categorical(self) -> list[str]:
        """The columns that new data must be read as categories."""
        parts = (self.node, self.edge, self.relation, self.graph, *(self.types.encoders if self.types else ()))
        type_columns = filter(None, (self.types.node_column, self.types.edge_column) if self.types else ())
        return [*(name for part in parts if part for name in part.categories), *type_columns]

    @property
    def reads_table(self) -> bool:
        """Whether the model takes anything from the graphs' own columns."""
        return bool(self.graph_columns or self.text or self.image)

    def with_columns(self, text: str | None, image: str | None) -> Self:
        """For data that has its texts or images in columns of other names."""
        for name, column, known in (("text", text, self.text), ("image", image, self.image)):
            if column and not known:
                raise InputError(f"The model was trained without any {name}, so leave out dataset.{name}.")
        return replace(
            self,
            text=replace(self.text, column=text) if self.text and text else self.text,
            image=replace(self.image, column=image) if self.image and image else self.image,
        )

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
        if self.types:
            return self._encode_typed(graphs, self.types, tally)
        edge = self.edge.with_absent_types(graphs.edge) if self.edge else graphs.edge
        graphs = replace(graphs, node=self.node.with_absent_types(graphs.node), edge=edge)
        x = self._encode_nodes(self.node, graphs, None, tally)
        edge_attr = self.edge.encode(graphs.edge, "edge", tally) if self.edge else None
        edge_weight = edge_type = None
        if self.weight:
            edge_weight = self.weight.encode(graphs.edge, "edge", tally).values[:, 0]
        if self.relation:
            relation = self.relation.encode(graphs.edge, "edge", tally)
            edge_type = np.where(relation.values[:, 0] > 0, relation.slots[:, 0], -1).astype(np.int64)
        return Encoded(graphs.node_ptr, graphs.edge_ptr, graphs.edges, x, edge_attr, edge_weight, edge_type)

    def _encode_nodes(self, own: Encoder, graphs: Graphs, rows: np.ndarray | None, tally: Tally) -> SparseRows:
        """Of the nodes `rows`, or of all."""
        sources = [(own, graphs.node, tally)]
        if self.degree and not own.names:
            sources.append((self.degree, degree_columns(graphs), Counter()))
        if self.walks:
            sources.append((self.walks, _walk_columns(graphs), Counter()))
        return side_by_side(
            [
                part.encode(columns if rows is None else columns.take(rows), "node", counts)
                for part, columns, counts in sources
            ]
        )

    def _encode_typed(self, graphs: Graphs, types: Types, tally: Tally) -> Encoded:
        node_type = types.of_nodes(graphs, tally)
        edge_type = types.of_edges(graphs, node_type, tally)
        nodes = [
            self._encode_nodes(own, graphs, np.flatnonzero(node_type == i), tally)
            for i, own in enumerate(types.nodes.values())
        ]
        edges = [
            relation.features.encode(graphs.edge.take(np.flatnonzero(edge_type == i)), "edge", tally)
            for i, relation in enumerate(types.relations)
        ]
        x, edge_attr = interleaved(nodes, node_type), interleaved(edges, edge_type) if edges else None
        return Encoded(graphs.node_ptr, graphs.edge_ptr, graphs.edges, x, edge_attr, None, edge_type, node_type)

    def unusable(self, graphs: Graphs) -> dict[int, str]:
        """The graphs that this model cannot take, with the reason."""
        if not (self.weight and self.needs_positive_weights):
            return {}
        weights = self.weight.encode(graphs.edge, "edge", Counter()).values[:, 0]
        negative = np.unique(np.searchsorted(graphs.edge_ptr, np.flatnonzero(weights < 0), "right") - 1)
        return dict.fromkeys(negative.tolist(), "it has a negative edge weight, which gcn cannot take")


def report_tally(tally: Tally) -> None:
    for what, level, outcome, noun in (
        ("empty", log.info, "Empty cells, filled with the training mean or with no category", "cell"),
        ("unseen", log.warning, "Categories that training did not see, read as no category", "cell"),
        ("left out", log.warning, "Left out, since training did not see their type or relation", None),
        ("no link", log.info, "No rows, since no pair of nodes is left to join", None),
        ("masked", log.info, "Graphs with no text or image, which is masked", "cell"),
        ("cut", log.warning, "Texts cut short, by text.max_tokens or the encoder's own limit", "cell"),
    ):
        found = [(name, count) for (kind, name), count in tally.items() if kind == what and count]
        if cells := [f"{counted(count, noun)} of {name}" if noun else counted(count, name) for name, count in found]:
            level("%s: %s", outcome, listing(cells, 6))


def _vector_lengths(graphs: Graphs) -> dict[str, int]:
    """A vector of the nodes and one of the edges may share a name."""
    kinds = {"node": graphs.node, "edge": graphs.edge}
    return {
        f"{kind} {name}": len(elements)
        for kind, columns in kinds.items()
        for name, elements in vector_names(columns.names).items()
    }


def _plain_encoders(blocks: Iterator[Graphs], categorical: list[str]) -> tuple[Encoder, Encoder]:
    node, edge = EncoderFit(), EncoderFit()
    for block in blocks:
        node.add(block.node)
        edge.add(block.edge)
    if empty := node.empty + edge.empty:
        log.info("Left out, since empty in every training graph: %s", listing(empty))
    return node.finish(categorical), edge.finish(categorical)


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
        usual = named(edge.categories, [EDGE_TYPE]) or named(edge.categories, ["relation", "type"])
        name = (usual or list(edge.categories))[0]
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
