"""Node and edge types. A plain graph has one of each, and each type has features of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from graphtrain.data.chunks import NODE_TYPE, named
from graphtrain.data.colours import mix
from graphtrain.data.encoder import Encoder, EncoderFit, SparseRows, Tally, category_indices
from graphtrain.data.graphs import Columns, Graphs
from graphtrain.errors import InputError, listing
from graphtrain.events import log
from graphtrain.tasks import in_sorted_order

# The types of whatever has none.
NODE, EDGE = "node", "to"
# Each relation is a convolution in each layer.
MOST_RELATIONS = 200
_USUAL_NAMES = {"node": ("node_type", "ntype", "type"), "edge": ("edge_type", "etype", "relation", "type")}


@dataclass(frozen=True)
class Relation:
    source: str
    name: str
    target: str
    features: Encoder
    # False where the data has the reverse already, as undirected data does.
    lacks_reverse: bool


@dataclass(frozen=True)
class Types:
    node_column: str | None
    edge_column: str | None
    nodes: dict[str, Encoder]
    relations: list[Relation]

    @classmethod
    def fit(cls, blocks: Iterable[Graphs], categorical: list[str]) -> Self:
        nodes: dict[str, EncoderFit] = defaultdict(EncoderFit)
        edges: dict[tuple[str, str, str], EncoderFit] = defaultdict(EncoderFit)
        forward, backward = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
        for graphs in blocks:
            node_column = _type_column(graphs.node, "node")
            edge_column = _type_column(graphs.edge, "edge")
            (node_names, node_codes), node_features = (
                _written(graphs.node, node_column, NODE),
                _rest(graphs.node, node_column),
            )
            (edge_names, edge_codes), edge_features = (
                _written(graphs.edge, edge_column, EDGE),
                _rest(graphs.edge, edge_column),
            )
            start, end = graphs.global_edges().T
            shape = (len(node_names), len(edge_names), len(node_names))
            triples = np.ravel_multi_index((node_codes[start], edge_codes, node_codes[end]), shape)
            kinds, relations = np.unique(node_codes), np.unique(triples)
            _require_few(max(len(kinds), len(relations)), node_column, edge_column)
            for code in kinds:
                nodes[node_names[code]].add(node_features.take(np.flatnonzero(node_codes == code)))
            for triple in relations:
                rows, (source, name, target) = np.flatnonzero(triples == triple), np.unravel_index(triple, shape)
                key = node_names[source], edge_names[name], node_names[target]
                edges[key].add(edge_features.take(rows))
                forward[key] += _fingerprint(start[rows], end[rows])
                backward[key] += _fingerprint(end[rows], start[rows])
        _require_few(len(edges), node_column, edge_column)
        types = cls(
            node_column,
            edge_column,
            {name: nodes[name].finish(categorical) for name in in_sorted_order(nodes)},
            [
                Relation(*key, edges[key].finish(categorical), backward[key] not in forward.values())
                for key in sorted(edges)
            ],
        )
        types._describe()
        return types

    def _describe(self) -> None:
        nodes = (
            f"{name} ({listing(_vectors_as_one(part.names), 4) if part.names else 'degree'})"
            for name, part in self.nodes.items()
        )
        log.info("Node types: %s", listing(nodes))
        if self.node_column is None:
            log.warning(
                "No column of node types: all nodes are of one. If a column has them, set dataset.node_type=NAME"
            )
        added = sum(relation.lacks_reverse for relation in self.relations)
        names = listing((f"{r.source} -{r.name}-> {r.target}" for r in self.relations), 8)
        log.info("Relations: %s%s", names, f"; the reverse of {added} is added" if added else "")

    @property
    def encoders(self) -> list[Encoder]:
        return [*self.nodes.values(), *(relation.features for relation in self.relations)]

    def of_nodes(self, graphs: Graphs, tally: Tally) -> np.ndarray:
        """Places in `nodes`, or -1."""
        types = _places(graphs.node, "node", self.node_column, list(self.nodes), NODE)
        tally["left out", "node"] += int((types < 0).sum())
        return types

    def of_edges(self, graphs: Graphs, node_types: np.ndarray, tally: Tally) -> np.ndarray:
        """Places in `relations`, or -1."""
        kinds, names = list(self.nodes), sorted({relation.name for relation in self.relations})
        # The last place of each axis serves the index -1.
        table = np.full((len(kinds) + 1, len(names) + 1, len(kinds) + 1), -1, dtype=np.int16)
        for i, relation in enumerate(self.relations):
            table[kinds.index(relation.source), names.index(relation.name), kinds.index(relation.target)] = i
        sources, targets = node_types[graphs.global_edges()].T
        types = table[sources, _places(graphs.edge, "edge", self.edge_column, names, EDGE), targets]
        tally["left out", "edge"] += int((types < 0).sum())
        return types


def node_types(graphs: Graphs) -> tuple[list[str], np.ndarray]:
    """By the column node_type alone: the names of the types, and each node's place among them."""
    return _written(graphs.node, next(iter(named(graphs.node.categories, [NODE_TYPE])), None), NODE)


def interleaved(parts: list[SparseRows], types: np.ndarray) -> SparseRows:
    """Row i is the next row of parts[types[i]]. Read it back with that part's width."""
    columns = max(part.slots.shape[1] for part in parts)
    slots, values = np.zeros((len(types), columns), np.int32), np.zeros((len(types), columns), np.float32)
    for i, part in enumerate(parts):
        if part.slots.size:
            # A repeated entry changes nothing, where a zero would overwrite slot 0.
            repeated = np.minimum(np.arange(columns), part.slots.shape[1] - 1)
            slots[types == i], values[types == i] = part.slots[:, repeated], part.values[:, repeated]
    return SparseRows(slots, values, max(part.width for part in parts))


def _type_column(columns: Columns, kind: str) -> str | None:
    return next((column for name in _USUAL_NAMES[kind] for column in named(columns.categories, [name])), None)


def _rest(columns: Columns, type_column: str | None) -> Columns:
    return columns.select([name for name in columns.names if name != type_column])


def _written(columns: Columns, column: str | None, default: str) -> tuple[list[str], np.ndarray]:
    """The names of the types, and each row's place among them."""
    if column is None:
        return [default], np.zeros(len(columns), dtype=np.int32)
    names, codes = list(dict.fromkeys([*columns.categories[column], default])), columns.code(column)
    return names, np.where(codes < 0, names.index(default), codes)


def _places(columns: Columns, kind: str, column: str | None, known: list[str], default: str) -> np.ndarray:
    if not len(columns):
        return np.empty(0, dtype=np.int16)
    if column is not None:
        columns = Encoder({}, {column: known}).match(columns, kind)
    names, codes = _written(columns, column, default)
    return category_indices(names, known).astype(np.int16)[codes]


def _fingerprint(start: np.ndarray, end: np.ndarray) -> int:
    """Equal for equal sets of edges, in any order."""
    return int(mix(mix(start.astype(np.uint64)) + end.astype(np.uint64)).sum())


def _vectors_as_one(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("[")[0] for name in names))


def _require_few(count: int, *columns: str | None) -> None:
    if count > MOST_RELATIONS:
        raise InputError(
            f"The type columns {listing(filter(None, columns))} make over {MOST_RELATIONS} types or relations, and "
            "model=hetero has a convolution for each. Name other columns with dataset.node_type and "
            "dataset.edge_type, or use model=rgcn with model.num_bases."
        )
