"""Splits that come from a file: our split.json, OGB's folders and Errica et al.'s folds."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.chunks import ID
from graphtrain.data.dataset import Dataset
from graphtrain.data.splits import PART_NAMES, PARTS, Split, complete
from graphtrain.errors import InputError, counted, listing
from graphtrain.events import log
from graphtrain.files import read_json
from graphtrain.readers.archives import children, stem, suffix
from graphtrain.readers.delimited import as_numbers, read_bare
from graphtrain.schema import SplitSpec


def read_splits(data: Dataset, spec: SplitSpec) -> list[Split]:
    path = Path(spec.path or "")
    # A run's folder, or a folder with a split for each named data set.
    inside = (path / name for name in ("split.json", f"{Path(data.name).name}.json"))
    path = next((file for file in inside if file.is_file()), path)
    count = data.store.content.table.height
    folds: list[Mapping[str, list[Any]]]
    if path.is_dir():
        folds, by_id = [read_positions(path, count)], False
    else:
        content = read_json(path)
        entries = content if isinstance(content, list) else [content]
        by_id = not any(isinstance(entry, dict) and "model_selection" in entry for entry in entries)
        folds = [_parts(entry, path, by_id) for entry in entries]
        if not folds:
            raise InputError(f"{path} lists no folds.")

    # A graph that was dropped is known, and maps to -1.
    index: dict[Any, int] = dict.fromkeys(data.skipped[ID] if by_id else range(count), -1)
    index |= zip(data.ids if by_id else data.positions.tolist(), range(len(data)), strict=True)
    splits = []
    for fold in folds:
        _check(fold, index, path, "id" if by_id else "position")
        parts = [np.array([index[key] for key in fold[part] if index[key] >= 0], dtype=np.int64) for part in PARTS]
        if unused := len(data) - sum(map(len, parts)):
            log.warning("%s leaves %s unused", path, counted(unused, "graph"))
        splits.append(complete(data, spec, *parts))
    return splits


def position_files(folder: Path) -> dict[str, Path]:
    files = [file for file in children(folder) if suffix(file) in (".csv", ".txt")] if folder.is_dir() else []
    return {part: file for part, names in PART_NAMES.items() for file in files if stem(file).lower() in names}


def read_positions(folder: Path, count: int) -> dict[str, list[int]]:
    files = position_files(folder)
    if "train" not in files or "test" not in files:
        raise InputError(
            f"{folder} needs train.csv, valid.csv and test.csv (or .csv.gz), with a 0-based position on each row."
        )
    fold = {part: list[int]() for part in PARTS}
    fold |= {
        part: as_numbers(read_bare(file, None), file, pl.Int64).to_series().to_list() for part, file in files.items()
    }
    _check(fold, range(count), folder, "position")
    return fold


def _parts(entry: Any, path: Path, by_id: bool) -> dict[str, list[Any]]:
    try:
        if not by_id:
            entry = entry["model_selection"][0] | {"test": entry["test"]}
        fold: dict[str, Any] = {
            part: next((entry[name] for name in names if name in entry), []) for part, names in PART_NAMES.items()
        }
        allowed = (str, int) if by_id else (int,)
        if not fold["train"] or any(
            not isinstance(keys, list) or any(type(k) not in allowed for k in keys) for keys in fold.values()
        ):
            raise TypeError
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(
            f'{path} is not a split. Write {{"train": [ids], "val": [ids], "test": [ids]}}, or a list of those.'
        ) from error
    return {part: list(map(str, keys)) if by_id else keys for part, keys in fold.items()}


def _check(fold: Mapping[str, list[Any]], known: Any, path: Path, noun: str) -> None:
    uses = Counter(key for keys in fold.values() for key in keys)
    if unknown := [key for key in uses if key not in known]:
        raise InputError(
            f"{path} has {counted(len(unknown), f'unknown {noun}')}: {listing(unknown, 5)}. Is it a split of this data?"
        )
    if repeated := [key for key, count in uses.items() if count > 1]:
        parts = [part for part, keys in fold.items() if repeated[0] in keys]
        raise InputError(
            f"The parts of {path} overlap: {counted(len(repeated), noun)} more than once, such as {repeated[0]} "
            f"(in {' and '.join(parts)}). List each graph once."
        )
