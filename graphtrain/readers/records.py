"""Graphs that come one at a time as arrays: JSON Lines, Hugging Face Parquet and PyG's Data."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data import graphs as packing
from graphtrain.data.chunks import ID, WHERE, Chunk, Source, from_edge_lists, vector_columns
from graphtrain.data.graphs import Columns, number_text
from graphtrain.readers import text
from graphtrain.readers.archives import suffix
from graphtrain.readers.delimited import ROW
from graphtrain.readers.sheets import parquet_pieces, parquet_schema
from graphtrain.schema import ReadOptions

MAX_NODES = 50_000_000
_NODE_FIELDS = ("node_feat", "x", "pos", "profile")
_EDGE_FIELDS = ("edge_attr", "edge_feat", "edge_type", "edge_weight")
_STRUCTURE = ("edge_index", "num_nodes", "y", *_NODE_FIELDS, *_EDGE_FIELDS)
# Where a graph came from, and its fields or the reason that it has none.
Record = tuple[str, Mapping[str, Any] | str]


class Invalid(Exception):
    """Why one graph is rejected."""


def claim(path: Path, options: ReadOptions) -> list[Path]:
    if not path.is_file():
        return []
    is_parquet = suffix(path) == ".parquet" and "edge_index" in parquet_schema(path)
    is_json = suffix(path) == ".json" and '"edge_index"' in next(text.lines(path, options.encoding), "")
    return [path] if is_parquet or is_json or suffix(path) in (".jsonl", ".ndjson") else []


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    if suffix(path) == ".parquet":
        rows = (row for piece in parquet_pieces(path, 2_000) for row in piece.iter_rows(named=True))
        return pack(((f"{path}, row {row.pop(ROW)}", row) for row in rows), Source("Parquet"))
    lines = enumerate(text.lines(path, options.encoding), 1)
    return pack(
        ((f"{path}, row {number}", _parse(line)) for number, line in lines if line.strip()), Source("JSON Lines")
    )


def _parse(line: str) -> Mapping[str, Any] | str:
    try:
        fields = json.loads(line)
    except RecursionError:
        return "its JSON is nested too deeply"
    except ValueError as error:
        return f"it is not valid JSON, and may be truncated ({str(error).split(':')[0]})"
    return fields if isinstance(fields, dict) and "edge_index" in fields else "it is not an object with an edge_index"


def cell_text(value: Any) -> str | None:
    """A Python value as a table would hold it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return "[" + ",".join(cell_text(item) or "nan" for item in value) + "]"
    if isinstance(value, float):
        return number_text(value)
    # JSON can hold half of an emoji, which is no text.
    return None if value is None or value == "" else str(value).encode(errors="replace").decode()


def label_cells(y: Any) -> dict[str, str | None]:
    """The column y, or y[0], y[1], ... for several labels."""
    values = np.array(y.tolist() if hasattr(y, "tolist") else y, dtype=object).reshape(-1)
    cells = [None if value != value else cell_text(value) for value in values]
    return {"y": cells[0]} if len(cells) == 1 else {f"y[{i}]": cell for i, cell in enumerate(cells)}


def text_table(rows: list[dict[str, str | None]]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema={name: pl.String for row in rows for name in row})


@dataclass
class _Piece:
    rows: list[dict[str, str | None]] = field(default_factory=list)
    node_counts: list[int] = field(default_factory=list)
    edges: list[np.ndarray] = field(default_factory=list)
    matrices: dict[str, list[np.ndarray]] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    size: int = 0


def pack(records: Iterable[Record], source: Source, integers_are_categories: bool = False) -> Iterator[Chunk]:
    """The first graph that has a field settles its width."""
    widths: dict[str, dict[str, int]] = {}
    categorical = {"edge_type"}
    labels: list[str] = []
    piece = _Piece()
    for where, fields in records:
        row: dict[str, str | None] = {WHERE: where}
        try:
            if isinstance(fields, str):
                raise Invalid(fields)
            row |= table_cells(fields)
            found = [name for name in row if name == "y" or name.startswith("y[")]
            labels = labels or found
            if found and found != labels:
                raise Invalid(f"its y has {len(found)} values where others have {len(labels)}")
            count, pairs, matrices = graph_arrays(fields)
            shapes = {
                kind: {name: matrices[name].shape[1] for name in names if name in matrices}
                for kind, names, rows in (("node", _NODE_FIELDS, count), ("edge", _EDGE_FIELDS, len(pairs)))
                if rows
            }
            for kind, shape in shapes.items():
                if kind not in widths and integers_are_categories:
                    categorical |= {
                        name for name in shape if matrices[name].dtype.kind in "iu" and name != "edge_weight"
                    }
                if widths.setdefault(kind, shape) != shape:
                    raise Invalid(
                        f"its {kind} features are {_widths_text(shape)} where others have {_widths_text(widths[kind])}"
                    )
        except Invalid as problem:
            piece.problems[len(piece.rows)] = str(problem)
            count, pairs, matrices = 0, np.empty((0, 2), dtype=np.int64), {}
        piece.rows.append(row)
        piece.node_counts.append(count)
        piece.edges.append(pairs)
        for name, matrix in matrices.items():
            piece.matrices.setdefault(name, []).append(matrix)
        piece.size += 100 + count + len(pairs) + sum(matrix.size for matrix in matrices.values()) // 4
        if piece.size >= packing.BLOCK_SIZE:
            yield _chunk(piece, replace(source, labels=labels), categorical)
            piece = _Piece()
    if piece.rows:
        yield _chunk(piece, replace(source, labels=labels), categorical)


def _widths_text(shape: dict[str, int]) -> str:
    return " and ".join(f"{name} of width {width}" for name, width in shape.items()) or "none"


def table_cells(fields: Mapping[str, Any]) -> dict[str, str | None]:
    cells = {}
    for name, value in fields.items():
        if hasattr(value, "shape") and np.prod(value.shape) == 1:
            value = value.item()
        if name not in _STRUCTURE and isinstance(value, str | int | float | PurePath):
            cells[name.lstrip("_")] = cell_text(value)
    if own_id := cells.get("graph_id") or cells.get("id"):
        cells[ID] = own_id
    return cells | (label_cells(fields["y"]) if fields.get("y") is not None else {})


def _array(fields: Mapping[str, Any], name: str) -> np.ndarray:
    try:
        array = np.asarray(fields[name])
    except ValueError as error:
        raise Invalid(f"the rows of its {name} have unequal widths") from error
    if array.dtype.kind not in "biuf":
        raise Invalid(f"its {name} holds something other than numbers")
    return array


def graph_arrays(fields: Mapping[str, Any]) -> tuple[int, np.ndarray, dict[str, np.ndarray]]:
    """The node count, the edges and the feature matrices of one graph."""
    given = {
        name: _array(fields, name)
        for name in ("edge_index", *_NODE_FIELDS, *_EDGE_FIELDS)
        if fields.get(name) is not None
    }
    index = given.pop("edge_index", np.empty(0))
    if index.size and (index.ndim != 2 or len(index) != 2):
        raise Invalid(f"its edge_index has the shape {list(index.shape)}, and must be [2, edges]")
    if index.dtype.kind == "f" and not (np.isfinite(index) & (index == np.round(index))).all():
        raise Invalid("its edge_index holds something other than whole numbers")
    pairs = index.reshape(2, -1).T.astype(np.int64)
    matrices = {name: array.reshape(len(array), -1) for name, array in given.items() if array.size and array.ndim}
    count = fields.get("num_nodes")
    if count is None:
        count = next((len(matrices[name]) for name in _NODE_FIELDS if name in matrices), int(pairs.max(initial=-1)) + 1)
    if not isinstance(count, int | float) or not 0 <= count <= MAX_NODES or count % 1:
        raise Invalid(f"its number of nodes, {count}, is not a whole number up to the limit of {MAX_NODES:,}")
    for name, matrix in matrices.items():
        expected, noun = (count, "nodes") if name in _NODE_FIELDS else (len(pairs), "edges")
        if len(matrix) != expected:
            raise Invalid(f"its {name} has {len(matrix)} rows for {expected} {noun}")
    return int(count), pairs, matrices


def _chunk(piece: _Piece, source: Source, categorical: set[str]) -> Chunk:
    def columns(names: tuple[str, ...], rows: int) -> Columns:
        numbers: dict[str, np.ndarray] = {}
        texts: dict[str, pl.Series] = {}
        for name in filter(piece.matrices.__contains__, names):
            matrix = np.concatenate(piece.matrices[name])
            plain = name.removeprefix("edge_") if name == "edge_weight" else name
            found = {plain: matrix[:, 0]} if name in ("edge_weight", "edge_type") else vector_columns(name, matrix)
            if name in categorical:
                texts |= {key: pl.Series(values.astype(np.int64)) for key, values in found.items()}
            else:
                numbers |= found
        return Columns.of(rows, numbers, texts)

    node, edge = (columns(_NODE_FIELDS, sum(piece.node_counts)), columns(_EDGE_FIELDS, sum(map(len, piece.edges))))
    graphs = from_edge_lists(piece.node_counts, piece.edges, node, edge)
    return Chunk(graphs, text_table(piece.rows), replace(source, weight="weight"), piece.problems)
