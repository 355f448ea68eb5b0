"""Labels that lie in a file beside the graphs: one on each line, or a table."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from graphtrain.data.chunks import FOLDER, ID, WHERE, named
from graphtrain.errors import InputError, listing
from graphtrain.events import log
from graphtrain.readers import text
from graphtrain.readers.archives import stem, suffix
from graphtrain.readers.delimited import ROW
from graphtrain.readers.records import label_cells, text_table
from graphtrain.readers.sheets import ROLES, TABLES, Sheet
from graphtrain.schema import ReadOptions

_KEY_NAMES = ("file", "filename", "file_name", "path", *ROLES["graph"], "id", "name")


def find_label_file(files: Iterable[Path], options: ReadOptions, only_table_counts: bool = True) -> list[Path]:
    """At most one file. An empty dataset.label_file means that labels are not wanted."""
    if options.label_file is not None:
        if options.label_file and not Path(options.label_file).is_file():
            raise InputError(f"dataset.label_file={options.label_file} does not exist.")
        return [Path(options.label_file)] if options.label_file else []
    tables = [file for file in files if suffix(file) in (*TABLES, ".npy") and "readme" not in file.name.lower()]
    found = [file for file in tables if "label" in file.name.lower() or stem(file) == "y"]
    if not found and only_table_counts:
        found = [file for file in tables if suffix(file) not in (".npy", ".txt")]
    if len(found) > 1:
        raise InputError(f"Several files could hold the labels: {listing(found)}. Choose with dataset.label_file.")
    return found


def load_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise InputError(f"{path} is truncated, or is not a plain NumPy array: {error}") from error


def with_labels(table: pl.DataFrame, path: Path, options: ReadOptions) -> pl.DataFrame:
    """`table` with the file's columns, matched by name where it has names and otherwise by order."""
    if suffix(path) == ".npy":
        return joined_in_order(table, text_table([label_cells(row) for row in load_array(path)]), path)
    if suffix(path) in (".txt", ".csv", ".tsv"):
        lines = [line.strip() for line in text.lines(path, options.encoding) if line.strip()]
        is_bare = lines and not any(mark in lines[0] for mark in ",;\t")
        if is_bare and not named(lines[:1], ("label", "labels", "y", "class", "target")):
            # With a line too many, only a first line that never comes again and is no number is a header.
            has_header = len(lines) == table.height + 1 and lines[0] not in lines[1:] and lines[0][0].isalpha()
            if not has_header:
                return joined_in_order(table, pl.DataFrame({"label": lines}), path)
    sheet = Sheet(path, options)
    table = table.with_columns(pl.lit(str(path.parent.absolute())).alias(FOLDER))
    labels = pl.concat(sheet.pieces(verbatim=named(sheet.columns, _KEY_NAMES)))
    by_name = _spellings(table)
    usual = [column for name in _KEY_NAMES for column in named(sheet.columns, [name])]
    if ID not in table.columns:
        # The graphs of a stack have only their positions, which a table may count from 1.
        for key, first in product(usual, (0, 1)):
            if sorted(labels[key].fill_null("")) == sorted(str(i + first) for i in range(table.height)):
                return table.with_columns(labels.drop(ROW).sort(pl.col(key).cast(pl.Int64)))
    naming = [c for c in (*usual, *sheet.columns) if len(by_name.keys() & set(labels[c])) > max(2, table.height / 2)]
    keys = naming or (usual if by_name else [])
    if not keys:
        log.info("Labels: the rows of %s are matched to the graphs by their order", path)
        return joined_in_order(table, labels.drop(ROW), path)

    rows: list[int | None] = [None] * table.height
    for row, (key, line) in enumerate(labels.select(keys[0], ROW).rows()):
        matches = by_name.get((key or "").replace("\\", "/"), [])
        if len(matches) != 1 or rows[matches[0]] is not None:
            why = {0: "no graph", 1: "a graph that has a row already"}.get(len(matches), "several graphs")
            raise InputError(f"{sheet.name}, row {line} labels '{key}', which names {why}. Correct that row.")
        rows[matches[0]] = row
    return table.with_columns(labels.drop(ROW).select(pl.all().gather(pl.Series(rows, dtype=pl.Int64))))


def _spellings(table: pl.DataFrame) -> dict[str, list[int]]:
    """The graphs by file name, with and without folder and ending."""
    found: dict[str, list[int]] = {}
    for index, graph in enumerate(table[ID].fill_null("?") if ID in table.columns else ()):
        for spelling in {graph, stem(Path(graph)), Path(graph).name, Path(graph).with_suffix("").as_posix()}:
            found.setdefault(spelling, []).append(index)
    return found


def joined_in_order(table: pl.DataFrame, labels: pl.DataFrame, path: Path) -> pl.DataFrame:
    if labels.height != table.height:
        raise InputError(
            f"{path} has {labels.height:,} labels for {table.height:,} graphs (the first is {table[WHERE][0]}). "
            "Give each graph one label."
        )
    return table.with_columns(labels)
