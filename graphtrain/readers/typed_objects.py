"""PyG's HeteroData, as plain graphs with node_type and edge_type columns and columns for each type's features."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from graphtrain.data.chunks import HETERO_DATA, OF_TYPE, WHERE, Chunk, Source, from_edge_lists, vector_columns
from graphtrain.data.graphs import Columns, offsets
from graphtrain.readers.records import Invalid, graph_arrays, table_cells, text_table

# The fields of the whole graph, of each node type, and of each (source, relation, target).
Typed = tuple[Mapping[str, Any], Mapping[str, Mapping[str, Any]], Mapping[tuple[str, str, str], Mapping[str, Any]]]


class _Part(NamedTuple):
    """The nodes or edges of one type in one graph."""

    type: str
    # Several relations may share their name, but not their features.
    owner: str
    rows: int
    matrices: dict[str, np.ndarray]


@dataclass
class _Parts:
    type_column: str
    parts: list[_Part] = field(default_factory=list)
    widths: dict[str, dict[str, int]] = field(default_factory=dict)

    def check(self, parts: list[_Part]) -> None:
        for part in parts:
            shape = {name: matrix.shape[1] for name, matrix in part.matrices.items()}
            if self.widths.setdefault(part.owner, shape) != shape:
                raise Invalid(
                    f"the features of its {part.owner} have the widths {shape} where others have "
                    f"{self.widths[part.owner]}"
                )

    def columns(self) -> Columns:
        ptr = offsets([part.rows for part in self.parts])
        pieces: dict[str, list[tuple[int, np.ndarray]]] = {}
        for start, part in zip(ptr, self.parts, strict=False):
            for name, matrix in part.matrices.items():
                pieces.setdefault(part.owner + OF_TYPE + name, []).append((start, matrix))
        types = pl.Series([part.type for part in self.parts], dtype=pl.String).gather(
            np.repeat(np.arange(len(ptr) - 1), np.diff(ptr))
        )
        numbers, texts = {}, {self.type_column: types}
        for name, found in sorted(pieces.items()):
            rows = np.concatenate([start + np.arange(len(matrix)) for start, matrix in found])
            values = np.concatenate([matrix for _, matrix in found])
            for column, cells in vector_columns(name, values).items():
                # As in PyG, where integer features index an embedding.
                if values.dtype.kind in "iu" and not name.endswith("edge_weight"):
                    texts[column] = pl.repeat(None, int(ptr[-1]), dtype=pl.Int64, eager=True).scatter(
                        rows, cells.astype(np.int64)
                    )
                else:
                    # NaN marks the rows of other types, so a written NaN becomes infinite, and is rejected.
                    numbers[column] = np.full(ptr[-1], np.nan, dtype=np.float32)
                    with np.errstate(over="ignore"):
                        numbers[column][rows] = np.where(np.isnan(cells), np.inf, cells)
        return Columns.of(int(ptr[-1]), numbers, texts)


def pack(graphs: Iterable[tuple[str, Typed | str]]) -> Iterator[Chunk]:
    """One chunk, since any graph may bring a new type, and with it new columns."""
    nodes, edges = _Parts("node_type"), _Parts("edge_type")
    rows: list[dict[str, str | None]] = []
    counts, pairs, problems = [], [], {}
    for where, graph in graphs:
        rows.append({WHERE: where})
        try:
            if isinstance(graph, str):
                raise Invalid(graph)
            rows[-1] |= table_cells(graph[0])
            own_nodes, own_edges, ends = _flattened(*graph[1:])
            nodes.check(own_nodes)
            edges.check(own_edges)
        except Invalid as problem:
            problems[len(rows) - 1] = str(problem)
            own_nodes, own_edges, ends = [], [], np.empty((0, 2), dtype=np.int64)
        nodes.parts += own_nodes
        edges.parts += own_edges
        counts.append(sum(part.rows for part in own_nodes))
        pairs.append(ends)
    table = text_table(rows)
    labels = [name for name in table.columns if name == "y" or name.startswith("y[")]
    ids = pl.Series([f"{part.type}/{i}" for part in nodes.parts for i in range(part.rows)], dtype=pl.String)
    source = Source(HETERO_DATA, None, labels, has_empty_cells=True)
    yield Chunk(from_edge_lists(counts, pairs, nodes.columns(), edges.columns()), table, source, problems, node_ids=ids)


def _flattened(
    node_stores: Mapping[str, Mapping[str, Any]], edge_stores: Mapping[tuple[str, str, str], Mapping[str, Any]]
) -> tuple[list[_Part], list[_Part], np.ndarray]:
    """The parts that are not empty, and the edges with nodes counted type after type."""
    nodes = [_Part(name, name, *_arrays(name, node_stores[name])[::2]) for name in sorted(node_stores)]
    counts = {part.type: part.rows for part in nodes}
    starts = dict(zip(counts, offsets(list(counts.values())), strict=False))
    edges, ends = [], [np.empty((0, 2), dtype=np.int64)]
    for key in sorted(edge_stores):
        owner = "-".join(key)
        fields = {name: value for name, value in edge_stores[key].items() if name != "edge_type"}
        _, pairs, matrices = _arrays(owner, fields | {"num_nodes": 0})
        if not len(pairs):
            continue
        for kind, indices in zip(key[::2], pairs.T, strict=True):
            # An index beyond its type would land on a node of the next.
            if len(outside := indices[(indices < 0) | (indices >= counts.get(kind, 0))]):
                raise Invalid(
                    f"an edge of {owner} leads to {kind} {outside[0]}, but by its x or num_nodes it has "
                    f"{counts.get(kind, 0)}"
                )
        edges.append(_Part(key[1], owner, len(pairs), matrices))
        ends.append(pairs + [starts[kind] for kind in key[::2]])
    return [part for part in nodes if part.rows], edges, np.concatenate(ends)


def _arrays(owner: str, fields: Mapping[str, Any]) -> tuple[int, np.ndarray, dict[str, np.ndarray]]:
    try:
        return graph_arrays(fields)
    except Invalid as problem:
        raise Invalid(f"in {owner}, {problem}") from None
