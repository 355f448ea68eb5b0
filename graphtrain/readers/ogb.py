"""The raw folder of an Open Graph Benchmark graph-property set, read without the ogb package."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from graphtrain.data.chunks import SMILES, SPLIT, WHERE, Chunk, Source, vector_columns
from graphtrain.data.graphs import Columns, Graphs, offsets
from graphtrain.errors import InputError
from graphtrain.readers.archives import children
from graphtrain.readers.delimited import ROW, as_numbers, read_bare
from graphtrain.readers.molecules import ATOM_FEATURES, BOND_FEATURES
from graphtrain.readers.sheets import Sheet
from graphtrain.readers.split_files import position_files, read_positions
from graphtrain.schema import ReadOptions

_PARTS = ("num-node-list", "num-edge-list", "edge", "node-feat", "edge-feat", "graph-label")
# What OGB's codes stand for, in our words, so that a model can move between OGB and SMILES.
_MEANINGS: dict[str, list[object]] = {
    "atomic_number": list(range(1, 119)),
    "chirality": ["CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER"],
    "charge": list(range(-5, 6)),
    "hybridization": ["SP", "SP2", "SP3", "SP3D", "SP3D2"],
    "bond_type": ["SINGLE", "DOUBLE", "TRIPLE", "AROMATIC"],
    "stereo": ["STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS", "STEREOANY"],
}


def _csv(folder: Path, name: str) -> Path | None:
    return next((file for file in (folder / f"{name}.csv.gz", folder / f"{name}.csv") if file.is_file()), None)


def _split_folder(path: Path) -> Path | None:
    folders = children(path / "split") if (path / "split").is_dir() else []
    return next((folder for folder in folders if position_files(folder)), None)


def claim(path: Path, options: ReadOptions) -> list[Path]:
    if not _csv(path / "raw", _PARTS[0]):
        return []
    split = _split_folder(path)
    files = [*(_csv(path / "raw", part) for part in _PARTS), _csv(path / "mapping", "mol")]
    return [file for file in files if file] + (list(position_files(split).values()) if split else [])


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    files = {part: file for part in _PARTS if (file := _csv(path / "raw", part))}
    if missing := [part for part in _PARTS[:3] if part not in files]:
        raise InputError(f"{path / 'raw'} has no {missing[0]}.csv.gz. Copy the whole set again.")
    cells = {part: read_bare(file, options.encoding) for part, file in files.items()}
    node_counts, edge_counts, pairs = (as_numbers(cells[part], files[part], pl.Int64).to_numpy() for part in _PARTS[:3])
    count, nodes, edges = len(node_counts), int(node_counts.sum()), int(edge_counts.sum())
    if "graph-label" in cells:
        # A graph whose labels are all missing is a blank row.
        every_row = pl.DataFrame({ROW: range(1, max(count, cells["graph-label"].height) + 1)})
        if cells["graph-label"].width > 2:
            cells["graph-label"] = every_row.join(cells["graph-label"], on=ROW, how="left", maintain_order="left")
    for part, rows in zip(_PARTS, (count, count, edges, nodes, edges, count), strict=True):
        if part in cells and cells[part].height != rows:
            raise InputError(
                f"{files[part]} has {cells[part].height:,} rows where the counts call for {rows:,}. "
                "It is truncated or from another set."
            )

    mapping = _csv(path / "mapping", "mol")
    node = _columns("node-feat", cells, files, nodes, ATOM_FEATURES if mapping else ())
    edge = _columns("edge-feat", cells, files, edges, BOND_FEATURES if mapping else ())
    table = {WHERE: f"{files[_PARTS[0]]}, row " + cells[_PARTS[0]][ROW].cast(pl.String)}
    labels = cells["graph-label"].drop(ROW).get_columns() if "graph-label" in cells else []
    names = ["label"] if len(labels) == 1 else [f"label_{i}" for i in range(len(labels))]
    if mapping:
        sheet = Sheet(mapping, options)
        molecules = pl.concat(sheet.pieces(verbatim=sheet.columns)).drop(ROW)
        if molecules.height == count and (smiles := sheet.find("smiles")):
            names = sheet.columns[: len(labels)] if sheet.columns.index(smiles) == len(labels) else names
            table |= molecules.to_dict() | {SMILES: molecules[smiles]}
    table |= {name: column.str.strip_suffix(".0") for name, column in zip(names, labels, strict=True)}
    if split := _split_folder(path):
        table[SPLIT] = pl.Series([None] * count, dtype=pl.String)
        for part, positions in read_positions(split, count).items():
            table[SPLIT].scatter(positions, part)
    graphs = Graphs(offsets(node_counts[:, 0]), offsets(edge_counts[:, 0]), pairs.reshape(-1, 2), node, edge)
    yield Chunk(graphs, pl.DataFrame(table), Source("OGB", directed=False, labels=names))


def _columns(
    part: str, cells: dict[str, pl.DataFrame], files: dict[str, Path], rows: int, chemical: tuple[str, ...]
) -> Columns:
    """OGB writes categories as integers and measurements with a point."""
    if part not in cells:
        return Columns.of(rows)
    name, written = part.replace("-", "_"), cells[part].drop(ROW)
    codes = written.cast(pl.Int64, strict=False)
    if any(column.has_nulls() for column in codes):
        return Columns.of(rows, vector_columns(name, as_numbers(cells[part], files[part], pl.Float64).to_numpy()))
    names = chemical if len(chemical) == codes.width else tuple(vector_columns(name, np.empty((0, codes.width))))
    columns = Columns.of(rows, texts=dict(zip(names, codes, strict=True)))
    for feature in _MEANINGS.keys() & set(names):
        meanings = dict(enumerate(map(str, _MEANINGS[feature])))
        columns.categories[feature] = [meanings.get(int(code), f"other {code}") for code in columns.categories[feature]]
    return columns
