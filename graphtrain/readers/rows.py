"""Graphs from rows of nodes and rows of edges that come in any order and need not fit in memory."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import numpy as np
import polars as pl

from graphtrain.data import graphs as packing
from graphtrain.data.cells import Census, to_columns
from graphtrain.data.chunks import NODE_TYPE, Chunk, Source, named, plain_name, user_columns
from graphtrain.data.graphs import Graphs, cut, offsets
from graphtrain.errors import listing
from graphtrain.readers.delimited import ROW

GRAPH, NODE, SOURCE, TARGET = "__graph", "__node", "__source", "__target"
# What the user calls a node, where NODE is only its position.
NAME = "__name"
# The columns that tell apart nodes of different types that share an id.
_TYPE_NAMES = {
    NODE: ("node_type", "ntype", "type"),
    SOURCE: ("source_type", "src_type", "from_type"),
    TARGET: ("target_type", "dst_type", "to_type"),
}
_NEVER_FEATURES = r"(.*_)?(id|idx|split|fold|mask)|(node|edge|row)?_?(id|index)|eid|group|unnamed:?_\d+"


class Places:
    """Finds ids among distinct known ones. A join would build its hash table again for each piece."""

    def __init__(self, known: pl.Series) -> None:
        import pandas

        self._index = pandas.Index(known.hash().to_numpy())

    def of(self, ids: pl.Series) -> np.ndarray:
        """-1 for an unknown id."""
        return self._index.get_indexer(ids.hash().to_numpy()).astype(np.int64)


class Rows:
    """Pieces with GRAPH (a position in the graph table), ROW, node ids and features, on disk."""

    def __init__(self, name: str, folder: Path, keys: tuple[str, ...], categorical: list[str]) -> None:
        self.name, self.folder, self.keys, self.categorical = name, folder, keys, categorical
        self.census: dict[str, Census] = {}
        self.left_out: dict[str, None] = {}
        self.ignored: set[str] = set()
        self._counts: list[tuple[np.ndarray, np.ndarray]] = []
        folder.mkdir()

    def add(self, piece: pl.DataFrame, ignore: list[str]) -> None:
        self.ignored.update(named(user_columns(piece), ignore))
        features = [name for name in user_columns(piece) if name not in self.ignored]
        for name in features:
            if re.fullmatch(_NEVER_FEATURES, plain_name(name)) and not named([name], self.categorical):
                self.left_out[name] = None
            else:
                self.census[name] = self.census.get(name, Census()) + Census.of(piece[name])
        piece = piece.select(GRAPH, ROW, *self.keys, *(name for name in features if name in self.census))
        piece = piece[np.argsort(piece[GRAPH].to_numpy() * piece.height + np.arange(piece.height))]
        with (self.folder / str(len(self._counts))).open("wb") as file:
            piece.write_parquet(file, compression="uncompressed", row_group_size=20_000, statistics=False)
        runs = piece[GRAPH].rle().struct.unnest()
        self._counts.append((runs["value"].to_numpy(), offsets(runs["len"].to_numpy())))

    def counts(self, graphs: int) -> np.ndarray:
        counts = np.zeros(graphs, dtype=np.int64)
        for positions, ptr in self._counts:
            counts[positions] += np.diff(ptr)
        return counts

    def of_graphs(self, first: int, stop: int) -> pl.DataFrame:
        schema = {GRAPH: pl.Int64, ROW: pl.Int64} | dict.fromkeys([*self.keys, *self.census], pl.String)
        parts = [pl.DataFrame(schema=schema)]
        for i, (positions, ptr) in enumerate(self._counts):
            start, end = ptr[np.searchsorted(positions, [first, stop])].tolist()
            if end > start:
                parts.append(pl.scan_parquet(self.folder / str(i), glob=False).slice(start, end - start).collect())
        return pl.concat(parts, how="diagonal_relaxed").select(list(schema))

    def place(self, row: int | None) -> str:
        return "" if row is None else f" ({self.name}, row {row})"


def assemble(
    table: pl.DataFrame, nodes: Rows | None, edges: Rows, source: Source, type_column: str | None
) -> Iterator[Chunk]:
    """Without `nodes`, a graph's nodes are the ends of its edges."""
    sizes = edges.counts(table.height) + (nodes.counts(table.height) if nodes else 0)
    source = replace(source, ignored=sorted(edges.ignored | (nodes.ignored if nodes else set())))
    if left_out := [name for rows in (nodes, edges) if rows for name in rows.left_out]:
        note = f"Not features, since they are ids, splits, groups or masks: {listing(left_out)}"
        source = replace(source, notes=[*source.notes, note])
    for part in cut(np.arange(table.height), sizes, packing.BLOCK_SIZE):
        graphs, problems, ids = _join(int(part[0]), len(part), nodes, edges, type_column)
        yield Chunk(graphs, table.slice(int(part[0]), len(part)), source, problems, node_ids=ids)


def _end_types(edges: pl.DataFrame) -> dict[str, str]:
    """The columns with the types of both ends, or nothing."""
    found = {end: named(edges.columns, _TYPE_NAMES[end]) for end in (SOURCE, TARGET)}
    return {end: columns[0] for end, columns in found.items()} if all(found.values()) else {}


def _nodes_of_ends(edges: pl.DataFrame, is_typed: bool) -> pl.DataFrame:
    types = {end: [pl.col(column).alias(NODE_TYPE)] for end, column in _end_types(edges).items() if is_typed}
    ends = [edges.select(GRAPH, pl.col(end).alias(NODE), *types.get(end, ())).unique() for end in (SOURCE, TARGET)]
    return pl.concat(ends).unique().drop_nulls(NODE).with_columns(pl.lit(0).alias(ROW))


def _with_types_in_ids(nodes: pl.DataFrame, edges: pl.DataFrame, column: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """In a graph where an id repeats, each id becomes type/id."""
    is_shared = pl.col(GRAPH).is_in(nodes.filter(pl.struct(GRAPH, NODE).is_duplicated())[GRAPH].implode())

    def typed(key: str, kind: str) -> pl.Expr:
        with_type = pl.concat_str(pl.col(kind).fill_null(""), key, separator="/")
        return pl.when(is_shared).then(with_type).otherwise(key).alias(key)

    return nodes.with_columns(typed(NODE, column)), edges.with_columns(starmap(typed, _end_types(edges).items()))


def _join(
    first: int, count: int, nodes: Rows | None, edges: Rows, type_column: str | None
) -> tuple[Graphs, dict[int, str], pl.Series]:
    problems: dict[int, str] = {}
    edge_rows = edges.of_graphs(first, first + count)
    edge_rows = edge_rows[np.argsort(edge_rows[GRAPH].to_numpy(), kind="stable")]
    node_rows = nodes.of_graphs(first, first + count) if nodes else _nodes_of_ends(edge_rows, type_column is not None)
    types = named(node_rows.columns, [type_column or ""]) or named(node_rows.columns, _TYPE_NAMES[NODE])
    if types and _end_types(edge_rows):
        node_rows, edge_rows = _with_types_in_ids(node_rows, edge_rows, types[0])
    # Nodes go by id, so that the order of the rows cannot change a result.
    names = node_rows.select(pl.col(NODE).drop_nulls().unique()).sort(pl.col(NODE).cast(pl.Int64, strict=False), NODE)
    known = Places(names[NODE])

    def keys(frame: pl.DataFrame, column: str) -> np.ndarray:
        """One integer for a graph and a node id, which is far quicker to match than text."""
        return frame[GRAPH].to_numpy() * (names.height + 1) + known.of(frame[column]) + 1

    node_keys = keys(node_rows, NODE)
    order = np.argsort(node_keys, kind="stable")
    node_rows, node_keys = node_rows[order], node_keys[order]
    node_ptr = offsets(np.bincount(node_rows[GRAPH].to_numpy() - first, minlength=count))
    if nodes:
        wrong = node_rows.filter(pl.Series(np.diff(node_keys, prepend=-1) == 0) | node_rows[NODE].is_null())
        for graph, node, row in wrong.unique(GRAPH, keep="first").select(GRAPH, NODE, ROW).rows():
            what = "a node has no id" if node is None else f"the node id '{node}' is a duplicate"
            remedy = "; if types share ids, give the edges source_type and target_type columns"
            is_typed = node is not None and types and not _end_types(edge_rows)
            problems[graph - first] = what + nodes.place(row) + (remedy if is_typed else "")

    pairs = np.empty((edge_rows.height, 2), dtype=np.int64)
    for i, end in enumerate((SOURCE, TARGET)):
        wanted = keys(edge_rows, end)
        found = np.searchsorted(node_keys, wanted)
        unknown = edge_rows.filter(np.append(node_keys, -1)[found] != wanted).sort(ROW)
        for graph, node, row in unknown.unique(GRAPH, keep="first").select(GRAPH, end, ROW).rows():
            what = "an edge has an empty end" if node is None else f"an edge leads to the unknown node '{node}'"
            problems[graph - first] = what + edges.place(row)
        pairs[:, i] = found - node_ptr[edge_rows[GRAPH].to_numpy() - first]

    columns = []
    for rows, frame in ((nodes, node_rows), (edges, edge_rows)):
        census = rows.census if rows else dict.fromkeys(types, Census(words=1))
        typed, wrong_rows = to_columns(frame, census, (rows or edges).categorical)
        for index, problem in wrong_rows.items():
            problems.setdefault(frame[GRAPH][index] - first, problem + (rows or edges).place(frame[ROW][index]))
        columns.append(typed)
    edge_ptr = offsets(np.bincount(edge_rows[GRAPH].to_numpy() - first, minlength=count))
    ids = node_rows[NAME if NAME in node_rows.columns else NODE]
    return Graphs(node_ptr, edge_ptr, pairs, columns[0], columns[1]), problems, ids
