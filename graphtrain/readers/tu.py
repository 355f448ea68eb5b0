"""The TU format. PyG's reader drops edgeless graphs and self-loops, and renumbers labels."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from graphtrain.data.chunks import WHERE, Chunk, Source, first_of_each_graph, vector_columns
from graphtrain.data.graphs import Columns, Graphs, offsets
from graphtrain.errors import InputError, listing
from graphtrain.readers.archives import children
from graphtrain.readers.delimited import ROW, as_numbers, read_bare
from graphtrain.schema import ReadOptions

_PARTS = (
    "A",
    "graph_indicator",
    *(f"{of}_{what}" for of in ("graph", "node", "edge") for what in ("labels", "attributes")),
)


def _files(path: Path) -> dict[str, Path]:
    """The files by part. PyG keeps them in raw/."""
    for folder in (path, path / "raw"):
        names = [file.name for file in children(folder)] if folder.is_dir() else []
        sets = {
            name.removesuffix(end) for name in names for end in ("_A.txt", "_graph_indicator.txt") if name.endswith(end)
        }
        if len(sets) > 1:
            raise InputError(f"{folder} holds several TU sets ({listing(sorted(sets))}). Give each its own folder.")
        for name in sets:
            return {part: folder / f"{name}_{part}.txt" for part in _PARTS}
    return {}


def claim(path: Path, options: ReadOptions) -> list[Path]:
    return [file for file in _files(path).values() if file.is_file()]


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    files = _files(path)
    for part in ("A", "graph_indicator"):
        if not files[part].is_file():
            raise InputError(f"{files[part]} is missing. A TU set needs it: copy the whole set again.")
    cells = {part: read_bare(file, options.encoding) for part, file in files.items() if file.is_file()}

    graph_of = _indices(cells["graph_indicator"], files["graph_indicator"], 1)[:, 0]
    pairs = _indices(cells["A"], files["A"], 2)
    if not len(graph_of):
        raise InputError(f"{files['graph_indicator']} is empty. Copy the set again.")
    count = int(graph_of.max()) + 1
    counts = {
        "graph": (count, "graph_indicator"),
        "node": (len(graph_of), "graph_indicator"),
        "edge": (len(pairs), "A"),
    }
    for part, frame in cells.items():
        kind = part.split("_")[0]
        if part.endswith(("labels", "attributes")) and frame.height != counts[kind][0]:
            raise InputError(
                f"{files[part]} has {frame.height:,} rows, but {files[counts[kind][1]]} has {counts[kind][0]:,} "
                f"{kind}s. One of them is truncated or from another set: give each {kind} one row."
            )
    if count > 10 * len(graph_of) + 1000:
        raise InputError(
            f"{files['graph_indicator']} counts {count:,} graphs for {len(graph_of):,} nodes. Number them from 1."
        )
    if (beyond := np.flatnonzero((pairs >= len(graph_of)).any(axis=1))).size:
        known = pairs[beyond[0]].min()
        graph = f" of graph {graph_of[known]}" if known < len(graph_of) else ""
        raise InputError(
            f"{files['A']}, row {cells['A'][ROW][int(beyond[0])]}: "
            f"an edge{graph} leads to node {pairs[beyond[0]].max() + 1}, "
            f"but {files['graph_indicator']} lists {len(graph_of):,} nodes. "
            "Correct the edge, or the indicator if it is truncated."
        )

    node_order = np.argsort(graph_of, kind="stable")
    edge_order = np.argsort(graph_of[pairs[:, 0]], kind="stable")
    pairs = pairs[edge_order]
    node_ptr = offsets(np.bincount(graph_of, minlength=count))
    edge_ptr = offsets(np.bincount(graph_of[pairs[:, 0]], minlength=count))
    local = np.empty_like(graph_of)
    local[node_order] = np.arange(len(graph_of)) - node_ptr[graph_of[node_order]]
    node, edge = (_columns("node", cells, files, node_order), _columns("edge", cells, files, edge_order))

    problems = {}
    for kind, columns, order, ptr in (("node", node, node_order, node_ptr), ("edge", edge, edge_order, edge_ptr)):
        part = f"{kind}_attributes"
        for graph_index, row in first_of_each_graph(np.flatnonzero(~np.isfinite(columns.numbers).all(axis=1)), ptr):
            problems[graph_index] = (
                f"an attribute is NaN or infinite ({files[part]}, row {cells[part][ROW][int(order[row])]})"
            )
    for graph_index, row in first_of_each_graph(
        np.flatnonzero(graph_of[pairs[:, 0]] != graph_of[pairs[:, 1]]), edge_ptr
    ):
        start, end = pairs[row]
        line = cells["A"][ROW][int(edge_order[row])]
        problems[graph_index] = (
            f"the edge {start + 1}, {end + 1} leaves it for graph {graph_of[end]} ({files['A']}, row {line})"
        )

    labels = _named("label", cells.get("graph_labels"))
    places = f"{path}, graph indicator " + pl.int_range(1, count + 1, eager=True).cast(pl.String)
    table = pl.DataFrame({WHERE: places} | labels | _named("graph_attribute", cells.get("graph_attributes")))
    graphs = Graphs(node_ptr, edge_ptr, local[pairs], node, edge)
    yield Chunk(graphs, table, Source("TU", labels=list(labels)), problems, node_ids=pl.Series(node_order + 1))


def _indices(frame: pl.DataFrame, path: Path, width: int) -> np.ndarray:
    """0-based, from the file's 1-based numbers."""
    if frame.is_empty():
        return np.empty((0, width), dtype=np.int64)
    if frame.width - 1 != width:
        raise InputError(
            f"{path}, row {frame[ROW][0]} has {frame.width - 1} values where {width} are expected, with commas between."
        )
    numbers = as_numbers(frame, path, pl.Int64).to_numpy()
    if (low := np.flatnonzero((numbers < 1).any(axis=1))).size:
        raise InputError(f"{path}, row {frame[ROW][int(low[0])]} has a number below 1. TU files count from 1.")
    return numbers - 1


def _named(name: str, frame: pl.DataFrame | None) -> dict[str, pl.Series]:
    columns = [] if frame is None else frame.drop(ROW).get_columns()
    return {name if len(columns) == 1 else f"{name}_{i}": column for i, column in enumerate(columns)}


def _columns(kind: str, cells: dict[str, pl.DataFrame], files: dict[str, Path], order: np.ndarray) -> Columns:
    numbers, part = {}, f"{kind}_attributes"
    if part in cells:
        numbers = vector_columns(f"{kind}_attribute", as_numbers(cells[part], files[part], pl.Float64).to_numpy())
    return Columns.of(len(order), numbers, _named(f"{kind}_label", cells.get(f"{kind}_labels"))).take(order)
