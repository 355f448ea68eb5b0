"""What a reader yields, and the one cleaning policy that all formats go through."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from graphtrain.data.graphs import Columns, Graphs, gather_rows, offsets
from graphtrain.errors import InputError, suggest
from graphtrain.schema import ReadOptions

# Columns of the graph table that are ours. The others are the user's, as text.
ID = "__id"  # the format's own id, if it has one
WHERE = "__where"  # the file and row, for messages
PROBLEM = "__problem"  # why the graph was rejected
SPLIT = "__split"  # the split that came with the data
SMILES = "__smiles"
FOLDER = "__folder"  # what the paths of images are relative to
IMAGE_HASH = "__image_hash"
NODE_TYPE, EDGE_TYPE = "node_type", "edge_type"
HETERO_DATA = "PyG HeteroData"
# Between a type of HeteroData and the name of a feature of that type.
OF_TYPE = "::"
NO_NODES = "it has no nodes"


@dataclass(frozen=True)
class Source:
    """What a reader understood."""

    format: str
    # True or False where the format says; None for an edge list that is taken as it is.
    directed: bool | None = None
    labels: list[str] = field(default_factory=list)
    weight: str | None = None
    # Whether NaN stands for an empty cell. Otherwise it is an error.
    has_empty_cells: bool = False
    notes: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """As read, `table` has a row for each graph. Once cleaned, rows with a PROBLEM have none."""

    graphs: Graphs
    table: pl.DataFrame
    source: Source
    problems: dict[int, str] = field(default_factory=dict)
    merged_edges: int = 0
    one_way_edges: int = 0
    # The format's own name for each node, if it has one.
    node_ids: pl.Series | None = None

    @property
    def is_directed(self) -> bool:
        return self.one_way_edges > 0 if self.source.directed is None else self.source.directed

    def ids_of_nodes(self, nodes: np.ndarray) -> pl.Series:
        """`nodes` are counted over all graphs. A node with no id has its position within its graph."""
        if self.node_ids is not None:
            return self.node_ids.gather(nodes).cast(pl.String)
        ptr = self.graphs.node_ptr
        return pl.Series(nodes - ptr[np.searchsorted(ptr, nodes, side="right") - 1]).cast(pl.String)


def user_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if not name.startswith("__")]


def plain_name(name: str) -> str:
    """A column's name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_.\-]+", "_", name.strip().casefold()).strip("_")


def spelt_like(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each name, its spelling among `known` if it has one there."""
    names, spellings = list(names), {plain_name(name): name for name in known}
    found = {name: spellings.get(plain_name(name), name) for name in names}
    return {name: name if spelling in names else spelling for name, spelling in found.items()}


def named(columns: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Those of `columns` that are wanted. The name of a vector selects all its elements."""
    names = {plain_name(name) for name in wanted}
    return [c for c in columns if plain_name(c) in names or plain_name(re.sub(r"\[\d+\]$", "", c)) in names]


def find_column(name: str, columns: Sequence[str], key: str) -> str:
    """The column that `name` means, whatever its case and spacing."""
    if name in columns:
        return name
    if matches := [column for column in columns if plain_name(column) == plain_name(name)]:
        return matches[0]
    raise InputError(f"{key} names the column '{name}', which the data lacks. {suggest(name, columns)}")


def clean(chunk: Chunk, options: ReadOptions) -> Chunk:
    """Reject invalid graphs, merge repeated edges, and give undirected edges both directions."""
    source, graphs = chunk.source, chunk.graphs
    source = replace(source, ignored=source.ignored + named(graphs.node.names + graphs.edge.names, options.ignore))
    node, edge = (
        _with_types(_chosen(columns, options), key, options)
        for columns, key in ((graphs.node, NODE_TYPE), (graphs.edge, EDGE_TYPE))
    )
    graphs = replace(graphs, node=node, edge=edge)
    if options.directed is not None:
        source = replace(source, directed=options.directed)
    if source.weight not in graphs.edge.number_names:
        source = replace(source, weight=None)

    problems = _find_problems(graphs, source) | chunk.problems
    reasons = pl.Series(PROBLEM, [problems.get(i) for i in range(len(graphs))], dtype=pl.String)
    node_ids = chunk.node_ids
    if problems:
        kept = np.flatnonzero(reasons.is_null().to_numpy())
        node_ids = None if node_ids is None else node_ids.gather(gather_rows(graphs.node_ptr, kept)[0])
        graphs = graphs.take(kept)

    listed = len(graphs.edges)
    graphs = _distinct_edges(replace(graphs, edges=graphs.edges.astype(np.int32)), source.weight)
    merged = listed - len(graphs.edges)
    if source.directed is False:
        graphs = _distinct_edges(_with_reverses(graphs), source.weight)
    one_way = _count_one_way(graphs) if source.directed is None else 0
    return Chunk(graphs, chunk.table.with_columns(reasons), source, {}, merged, one_way, node_ids)


def _chosen(columns: Columns, options: ReadOptions) -> Columns:
    ignored = named(columns.names, options.ignore)
    columns = columns.select([name for name in columns.names if name not in ignored])
    return columns.as_categories(named(columns.number_names, options.categorical))


def _with_types(columns: Columns, key: str, options: ReadOptions) -> Columns:
    """The column of types as categories, and under the name `key`."""
    chosen = getattr(options, key)
    if chosen is None:
        return columns
    if plain_name(chosen) != key and len(columns) and (options.columns.binding or named(columns.names, [chosen])):
        names = {name: f"other {name}" if plain_name(name) == key else name for name in columns.names}
        columns = columns.renamed(names | {find_column(chosen, columns.names, f"dataset.{key}"): key})
    return columns.as_categories([name for name in columns.number_names if plain_name(name) == key])


def _find_problems(graphs: Graphs, source: Source) -> dict[int, str]:
    problems: dict[int, str] = {}
    for kind, columns, ptr in (("node", graphs.node, graphs.node_ptr), ("edge", graphs.edge, graphs.edge_ptr)):
        wrong = np.isinf(columns.numbers) if source.has_empty_cells else ~np.isfinite(columns.numbers)
        for graph, row in first_of_each_graph(np.flatnonzero(wrong.any(axis=1)), ptr):
            name = columns.number_names[wrong[row].argmax()]
            problems[graph] = f"its {kind} feature {name} is NaN or infinite"
    counts = np.diff(graphs.node_ptr)
    limit = np.repeat(counts, np.diff(graphs.edge_ptr))[:, None]
    outside = ((graphs.edges < 0) | (graphs.edges >= limit)).any(axis=1)
    for graph, row in first_of_each_graph(np.flatnonzero(outside), graphs.edge_ptr):
        start, end = graphs.edges[row]
        problems[graph] = f"the edge {start} -> {end} leaves the graph, whose nodes are 0 to {counts[graph] - 1}"
    return problems | dict.fromkeys(np.flatnonzero(counts == 0).tolist(), NO_NODES)


def first_of_each_graph(rows: np.ndarray, ptr: np.ndarray) -> Iterable[tuple[int, int]]:
    """Pairs of a graph and the first of `rows` that lies in it."""
    graphs, first = np.unique(np.searchsorted(ptr, rows, side="right") - 1, return_index=True)
    return zip(graphs.tolist(), rows[first].tolist(), strict=True)


def _edge_keys(graphs: Graphs, reverse: bool = False) -> np.ndarray:
    start, end = graphs.global_edges().T
    return end * len(graphs.node) + start if reverse else start * len(graphs.node) + end


def _distinct_edges(graphs: Graphs, weight: str | None) -> Graphs:
    """Each edge once, sorted, so that the order of rows in a file cannot change a result."""
    keys = _edge_keys(graphs)
    order = np.argsort(keys, kind="stable")
    repeat = np.diff(keys[order], prepend=-1) == 0
    if repeat.any() and graphs.edge.names:
        # Compared as bits, so that two empty cells match. Adding zero turns -0.0 into 0.0.
        features = np.hstack([(graphs.edge.numbers + np.float32(0)).view(np.int32), graphs.edge.codes])
        tied = np.flatnonzero(repeat | np.roll(repeat, -1))
        rows = order[tied]
        # Of a node's self-loops GCN keeps the last, which should not hang on features it never sees.
        weights = [graphs.edge.number(weight)[rows]] if weight else []
        order[tied] = rows[np.lexsort((*features[rows].T, *weights, keys[rows]))]
        later = np.flatnonzero(repeat)
        repeat[later] = (features[order[later]] == features[order[later - 1]]).all(axis=1)
    return graphs.take_edges(order[~repeat])


def _with_reverses(graphs: Graphs) -> Graphs:
    twice = np.repeat(np.arange(len(graphs.edges)), 2)
    edges = np.hstack([graphs.edges, graphs.edges[:, ::-1]]).reshape(-1, 2)
    return replace(graphs, edge_ptr=graphs.edge_ptr * 2, edges=edges, edge=graphs.edge.take(twice))


def _count_one_way(graphs: Graphs) -> int:
    keys, reverses = _edge_keys(graphs), _edge_keys(graphs, reverse=True)
    return int((keys.take(np.searchsorted(keys, reverses), mode="clip") != reverses).sum())


def from_edge_lists(node_counts: list[int], edges: list[np.ndarray], node: Columns, edge: Columns) -> Graphs:
    """Graphs from one [edges, 2] array each."""
    joined = np.concatenate([np.empty((0, 2), dtype=np.int64), *edges])
    return Graphs(offsets(node_counts), offsets([len(pairs) for pairs in edges]), joined, node, edge)


def vector_columns(name: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name}[{i}]": column for i, column in enumerate(matrix.T)}
