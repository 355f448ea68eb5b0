"""Stacks of adjacency or correlation matrices in .npy and .npz files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.chunks import ID, WHERE, Chunk, Source, user_columns
from graphtrain.errors import InputError, listing
from graphtrain.readers import records
from graphtrain.readers.archives import children, natural_order, open_zip, suffix
from graphtrain.readers.label_files import find_label_file, joined_in_order, load_array, with_labels
from graphtrain.schema import ReadOptions

_LABEL_KEYS = ("labels", "label", "y")


def _files(path: Path, options: ReadOptions) -> tuple[list[Path], list[Path]]:
    """The files of matrices, and the label file if there is one."""
    arrays = [file for file in ([path] if path.is_file() else children(path)) if suffix(file) in (".npy", ".npz")]
    if not arrays:
        return [], []
    beside = [file for file in children(arrays[0].parent) if file != path and file.is_file()]
    # Beside one of several stacks, its own labels are those that share its name.
    namesakes = [file for file in beside if file.name.startswith((f"{path.stem}.", f"{path.stem}_")) and path.is_file()]
    labels = find_label_file(namesakes, options) or find_label_file(beside, options, only_table_counts=path.is_dir())
    return [
        file
        for file in arrays
        if file == path or not ("label" in file.name.lower() or file.stem == "y" or file in labels)
    ], labels


def claim(path: Path, options: ReadOptions) -> list[Path]:
    arrays, labels = _files(path, options)
    return arrays and arrays + labels


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    files, label_file = _files(path, options)
    matrices, table, own_labels = _load(files)
    if own_labels is not None and not options.label_file:
        table = joined_in_order(table, records.text_table([records.label_cells(row) for row in own_labels]), files[0])
    elif label_file:
        table = with_labels(table, label_file[0], options)

    # The rows of a correlation matrix say more about a node than its degree does.
    is_correlation = _look_like_correlations(matrices) if options.correlation is None else options.correlation
    notes = ["Correlation matrices: a node's features are its row, and the diagonal is no edge"] * is_correlation
    if is_correlation and options.threshold is None and options.top_k is None:
        notes.append("Every pair of nodes is an edge; dataset.threshold or dataset.top_k keeps the strongest")
    graphs = (
        (where, _fields(matrix, is_correlation, options)) for where, matrix in zip(table[WHERE], matrices, strict=True)
    )
    start, labels = 0, [name for name in user_columns(table) if name.startswith("y[")]
    for chunk in records.pack(graphs, Source("matrices", notes=notes)):
        yield replace(chunk, table=table.slice(start, chunk.table.height), source=replace(chunk.source, labels=labels))
        start += chunk.table.height


def _look_like_correlations(matrices: list[np.ndarray]) -> bool:
    first = next((matrix for matrix in matrices if np.isfinite(matrix).all()), np.zeros((1, 1)))
    return bool((first < 0).any() or (np.allclose(first.diagonal(), 1) and not np.isin(first, (0, 1)).all()))


def _load(files: list[Path]) -> tuple[list[np.ndarray], pl.DataFrame, np.ndarray | None]:
    """The matrices, their graph table, and the labels that an .npz file holds."""
    matrices: list[np.ndarray] = []
    rows: list[dict[str, str | None]] = []
    labels = None
    for file in files:
        arrays = {file.name: load_array(file)} if suffix(file) == ".npy" else _load_npz(file)
        if key := next((key for key in _LABEL_KEYS if key in arrays), None):
            own = np.atleast_1d(arrays.pop(key))
            labels = own if labels is None else np.concatenate([labels, own])
        square = {
            k: a
            for k, a in arrays.items()
            if a.ndim in (2, 3) and a.shape[-1] == a.shape[-2] and a.size and a.dtype.kind in "biuf"
        }
        if not square or (len(square) > 1 and any(array.ndim == 3 for array in square.values())):
            shapes = listing(f"{name} {list(array.shape)}" for name, array in arrays.items())
            raise InputError(
                f"{file} must hold one stack of numbers, [graphs, nodes, nodes], or square matrices. It has: {shapes}."
            )
        for name in sorted(square, key=natural_order):
            if square[name].ndim == 2:
                matrices.append(square[name])
                is_alone = len(square) == 1
                rows.append({ID: file.name, WHERE: str(file)} if is_alone else {ID: name, WHERE: f"{file}, {name}"})
            else:
                matrices += list(square[name])
                rows += [{WHERE: f"{file}, matrix {i}"} for i in range(len(square[name]))]
    return matrices, records.text_table(rows), labels


def _load_npz(path: Path) -> dict[str, np.ndarray]:
    with open_zip(path):
        try:
            with np.load(path, allow_pickle=False) as archive:
                return {name: np.asarray(array) for name, array in archive.items()}
        except (ValueError, MemoryError) as error:
            raise InputError(f"{path} is damaged, or holds more than plain NumPy arrays: {error}") from error


def _fields(stored: np.ndarray, is_correlation: bool, options: ReadOptions) -> dict[str, Any] | str:
    matrix = np.asarray(stored, dtype=np.float64)
    if not np.isfinite(matrix).all():
        return "its matrix holds NaN or infinite values"
    is_symmetric = np.allclose(matrix, matrix.T)
    if is_symmetric:
        # Rounding must not give the two directions of an edge different weights.
        matrix = (matrix + matrix.T) / 2
    strength = np.abs(matrix)
    if is_correlation:
        np.fill_diagonal(strength, 0)
    keep = (strength > 0) & (strength >= (options.threshold or 0))
    if options.top_k is not None:
        strongest = np.zeros_like(keep)
        np.put_along_axis(strongest, np.argsort(-strength, axis=1, kind="stable")[:, : options.top_k], True, axis=1)
        keep &= (strongest | strongest.T) if is_symmetric else strongest
    fields = {"edge_index": np.argwhere(keep).T, "edge_weight": matrix[keep], "num_nodes": len(matrix)}
    return fields | ({"profile": matrix} if is_correlation else {})
