"""Tables of graphs, nodes and edges, in a folder or a workbook. DGL's CSV layout is one of them."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl
import yaml

from graphtrain.data.chunks import ID, Chunk, Source, named, plain_name
from graphtrain.errors import InputError, listing
from graphtrain.readers import text
from graphtrain.readers.archives import children, stem, suffix
from graphtrain.readers.delimited import ROW
from graphtrain.readers.rows import GRAPH, NODE, SOURCE, TARGET, Places, Rows, assemble
from graphtrain.readers.sheets import TABLES, WORKBOOKS, Sheet, tab_names
from graphtrain.schema import ReadOptions

_TABLE_NAMES = {
    "edges": ("edges", "edge", "edge_list", "edgelist", "links"),
    "nodes": ("nodes", "node", "node_list", "vertices"),
    "graphs": ("graphs", "graph", "labels", "graph_labels"),
}
_DGL_FIELDS = {"graph": "graph_id_field", "node": "node_id_field", "source": "src_id_field", "target": "dst_id_field"}


def claim(path: Path, options: ReadOptions) -> list[Path]:
    if path.is_file():
        return [path] if suffix(path) in WORKBOOKS and _pick("edges", tab_names(path), path) else []
    tables = [child for child in children(path) if suffix(child) in TABLES]
    if (path / "meta.yaml").is_file():
        return [path / "meta.yaml", *tables]
    known = named(map(stem, tables), [name for names in _TABLE_NAMES.values() for name in names])
    return [file for file in tables if stem(file) in known] if named(known, _TABLE_NAMES["edges"]) else []


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    is_dgl = (path / "meta.yaml").is_file()
    sheets = _dgl_sheets(path, options) if is_dgl else _sheets(path, options)
    ids = _GraphIds(sheets.get("graphs"))
    nodes = None
    if "nodes" in sheets:
        nodes = _spill(sheets["nodes"], {NODE: "node"}, ids, scratch / "nodes")
    edges = _spill(sheets["edges"], {SOURCE: "source", TARGET: "target"}, ids, scratch / "edges")
    source = Source(
        "DGL tables" if is_dgl else "tables", is_dgl, weight=sheets["edges"].find("weight"), has_empty_cells=True
    )
    yield from assemble(ids.table, nodes, edges, source, options.node_type)


def _pick(table: str, names: list[str], path: Path) -> str | None:
    for wanted in _TABLE_NAMES[table]:
        found = [name for name in names if plain_name(stem(Path(name)) if path.is_dir() else name) == wanted]
        if len(found) > 1:
            raise InputError(f"{path} has more than one {table} table: {listing(found)}. Keep one.")
        if found:
            return found[0]
    return None


def _sheets(path: Path, options: ReadOptions) -> dict[str, Sheet]:
    names = tab_names(path) if path.is_file() else [file.name for file in claim(path, options)]
    picked = {table: name for table in _TABLE_NAMES if (name := _pick(table, names, path))}
    return {
        table: Sheet(path, options, name) if path.is_file() else Sheet(path / name, options)
        for table, name in picked.items()
    }


def _dgl_sheets(folder: Path, options: ReadOptions) -> dict[str, Sheet]:
    path, sheets = folder / "meta.yaml", {}
    try:
        meta = yaml.safe_load("".join(text.lines(path)))
        entries = {"edges": meta["edge_data"], "nodes": meta.get("node_data"), "graphs": meta.get("graph_data")}
        for table, entry in entries.items():
            if isinstance(entry, list) and len(entry) > 1:
                raise InputError(
                    f"{path} lists several {table} files. Join them, with a type column to tell them apart."
                )
            if entry := entry[0] if isinstance(entry, list) and entry else entry:
                if (file := folder / entry["file_name"]) not in claim(folder, options):
                    raise InputError(f"{path} names the table {entry['file_name']}, which is not beside it.")
                roles = options.columns.but(
                    **{role: str(entry[key]) for role, key in _DGL_FIELDS.items() if key in entry}
                )
                stated = {"delimiter": options.delimiter or meta.get("separator"), "columns": roles}
                sheets[table] = Sheet(file, options.but(**stated))
    except (yaml.YAMLError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a meta.yaml in DGL's layout: {error!r}.") from error
    return sheets


class _GraphIds:
    """The graph table. Without a graphs sheet it grows as ids turn up."""

    def __init__(self, sheet: Sheet | None) -> None:
        self.sheet = sheet
        self.table = pl.DataFrame(schema={ID: pl.String})
        if sheet is not None:
            column = sheet.require("graph", also=("id", "name"))
            rows = pl.concat(sheet.pieces(verbatim=[column]))
            if rows.is_empty():
                raise InputError(f"{sheet.name} lists no graphs.")
            _require_ids(rows, column, sheet)
            if (repeated := rows.filter(pl.col(column).is_duplicated())).height:
                same = repeated.filter(pl.col(column) == repeated[column][0])
                raise InputError(
                    f"The graph id '{same[column][0]}' is a duplicate: {sheet.name}, rows {listing(same[ROW])}. "
                    "Give each graph one row."
                )
            self.table = sheet.with_places(rows).with_columns(pl.col(column).alias(ID))
        self._known = Places(self.table[ID])

    def positions(self, piece: pl.DataFrame, column: str, sheet: Sheet) -> pl.Series:
        _require_ids(piece, column, sheet)
        places = self._known.of(piece[column])
        if (places < 0).any():
            unknown = piece.filter(places < 0).select(ROW, pl.col(column).alias(ID))
            if self.sheet is not None:
                raise InputError(
                    f"{sheet.name}, row {unknown[ROW][0]} belongs to the graph '{unknown[ID][0]}', which has no row "
                    f"and so no label in {self.sheet.name}. Add it there, or remove its rows."
                )
            new = sheet.with_places(unknown.unique(ID, keep="first", maintain_order=True))
            self.table = pl.concat([self.table, new], how="diagonal")
            self._known = Places(self.table[ID])
            places = self._known.of(piece[column])
        return pl.Series(GRAPH, places)


def _require_ids(rows: pl.DataFrame, column: str, sheet: Sheet) -> None:
    if rows[column].has_nulls():
        raise InputError(
            f"{sheet.name}, row {rows.filter(pl.col(column).is_null())[ROW][0]} has no {column}. Fill it in."
        )


def _spill(sheet: Sheet, roles: dict[str, str], ids: _GraphIds, folder: Path) -> Rows:
    graph = sheet.require("graph")
    keys = {sheet.require(role): key for key, role in roles.items()}
    rows = Rows(sheet.name, folder, tuple(roles), sheet.options.categorical)
    for piece in sheet.pieces(verbatim=[graph, *keys]):
        positions = ids.positions(piece, graph, sheet)
        # pandas writes 1 as 1.0 in a column that had an empty cell.
        if floats := [name for name in keys if piece[name].str.ends_with(".0").any()]:
            piece = piece.with_columns(pl.col(floats).str.replace(r"^(\d+)\.0$", "$1"))
        rows.add(piece.drop(graph).rename(keys).with_columns(positions), sheet.options.ignore)
    return rows
