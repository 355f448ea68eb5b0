"""Dividing a data set into training, validation and test graphs."""

import json
import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from graphtrain.data.chunks import SMILES, SPLIT, WHERE
from graphtrain.data.dataset import Dataset
from graphtrain.data.derived import derived_file
from graphtrain.errors import InputError, counted, import_extra, listing
from graphtrain.events import log, progress
from graphtrain.files import read_json
from graphtrain.schema import SplitSpec

PARTS = ("train", "val", "test")
PART_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test", "testing")}
PART_OF = {name: part for part, names in PART_NAMES.items() for name in names}


@dataclass(frozen=True)
class Split:
    """Sorted indices into a Dataset."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    def ids(self, data: Dataset) -> dict[str, list[str]]:
        return {part: data.ids.gather(getattr(self, part)).to_list() for part in PARTS}


def make_splits(data: Dataset, spec: SplitSpec) -> list[Split]:
    """One split, or one for each fold, by any method but `file`."""
    everything = np.arange(len(data))
    own = data.table[SPLIT] if SPLIT in data.table.columns else None
    if spec.method == "column":
        return [_from_column(data, data.column(spec.column or "", "split.column"), spec)]
    if spec.method == "auto" and own is not None and (own == "train").any():
        return [complete(data, spec, *(np.flatnonzero(own.eq_missing(part).to_numpy()) for part in PARTS))]

    # A separate test file stays the test set, whatever the method.
    test = everything[:0]
    if own is not None and not (own == "train").any():
        test = np.flatnonzero(own.eq_missing("test").to_numpy())
    pool = np.setdiff1d(everything, test)
    if len(pool) < 3:
        raise InputError(f"{data.name} has {counted(len(pool), 'graph')}: too few to split in three.")
    if spec.method == "scaffold":
        train, val, rest = _by_scaffold(data, pool, spec.val, 0 if len(test) else spec.test)
        return [complete(data, spec, train, val, np.concatenate([test, rest]))]

    _warn_of_small_classes(data, pool, spec.num_folds if spec.method == "kfold" else 3)
    divider = _Divider(data, spec)
    if spec.method != "kfold":
        share = spec.val
        if not len(test):
            pool, test = divider.hold_out(pool, spec.test)
            share /= 1 - spec.test
        return [complete(data, spec, *divider.hold_out(pool, share), test)]
    folds = divider.folds(pool, spec.num_folds)
    if len(test):
        return [complete(data, spec, rest, held, test) for rest, held in folds]
    return [complete(data, spec, *divider.hold_out(rest, spec.val), held) for rest, held in folds]


def complete(data: Dataset, spec: SplitSpec, train: np.ndarray, val: np.ndarray, test: np.ndarray) -> Split:
    """A checked split. Where the user gave no validation graphs, they come out of training."""
    if not len(val) and len(train) > 1 and spec.method in ("auto", "column", "file"):
        log.info("The split has no validation graphs: taking %.0f%% of the training graphs", spec.val * 100)
        train, val = _Divider(data, spec.but(column=None)).hold_out(np.sort(train), spec.val)
    for part, indices in zip(PARTS, (train, val, test), strict=True):
        if not len(indices):
            raise InputError(
                f"split={spec.method} leaves no {part} graphs in {data.name}. Add data, or change the split."
            )
    return Split(np.sort(train), np.sort(val), np.sort(test))


class _Divider:
    """Stratified divisions that keep each group together, where there are groups."""

    def __init__(self, data: Dataset, spec: SplitSpec) -> None:
        self.seed, self.strata = spec.seed, _strata(data)
        self.groups: np.ndarray | None = None
        if spec.column is not None:
            column = data.column(spec.column, "split.column")
            if column.has_nulls():
                where = data.table[WHERE].filter(column.is_null())[0]
                raise InputError(f"The group column {column.name} is empty in {where}. Fill it in.")
            self.groups = column.rank("dense").to_numpy()

    def folds(self, pool: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

        groups = None if self.groups is None else self.groups[pool]
        units, noun = (len(pool), "graph") if groups is None else (len(np.unique(groups)), "group")
        if units < count:
            raise InputError(f"{counted(units, noun)} cannot fill {count} parts. Add data, or lower split.num_folds.")
        strata = self.strata[pool]
        if np.bincount(strata).max() < count:
            strata = np.zeros_like(strata)
        splitter = StratifiedKFold if groups is None else StratifiedGroupKFold
        with warnings.catch_warnings():
            # We warn of small classes ourselves, by name.
            warnings.filterwarnings("ignore", "The least populated class")
            pairs = splitter(count, shuffle=True, random_state=self.seed).split(pool, strata, groups)
            return [(pool[rest], pool[held]) for rest, held in pairs]

    def hold_out(self, pool: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.model_selection import train_test_split

        if self.groups is not None:
            count = max(2, min(len(np.unique(self.groups[pool])), max(10, round(1 / share))))
            parts = [held for _, held in self.folds(pool, count) if len(held)]
            sizes = np.cumsum([len(part) for part in parts])
            held = np.concatenate(parts[: 1 + np.abs(sizes[:-1] - share * len(pool)).argmin()])
            return np.setdiff1d(pool, held), np.sort(held)
        size = max(1, round(share * len(pool)))
        # A class of one stays in training.
        movable = pool[np.bincount(self.strata[pool])[self.strata[pool]] > 1]
        if len(movable) <= size:
            movable = pool
        strata = self.strata[movable]
        counts = np.unique(strata, return_counts=True)[1]
        stratify = strata if counts.min() > 1 and len(counts) <= min(size, len(movable) - size) else None
        size = min(size, len(movable) - 1)
        _, held = train_test_split(movable, test_size=size, stratify=stratify, random_state=self.seed)
        return np.setdiff1d(pool, held), np.sort(held)


def _strata(data: Dataset) -> np.ndarray:
    if not data.task.multilabel:
        return data.targets
    # Each graph goes with its rarest positive label.
    positive = data.targets == 1
    rarest_first = np.argsort(positive.sum(axis=0), kind="stable")
    return np.where(positive.any(axis=1), positive[:, rarest_first].argmax(axis=1) + 1, 0)


def _warn_of_small_classes(data: Dataset, pool: np.ndarray, least: int) -> None:
    if data.task.multilabel or data.task.of_pairs:
        return
    counts = np.bincount(data.targets[pool], minlength=data.task.width)
    if small := [f"{name} ({n})" for name, n in zip(data.task.classes, counts, strict=True) if n < least]:
        log.warning("Classes with too few graphs to stratify, so some splits lack them: %s", listing(small))


def _from_column(data: Dataset, column: pl.Series, spec: SplitSpec) -> Split:
    parts = column.str.to_lowercase().replace_strict(PART_OF, default=None)
    if parts.has_nulls():
        row = parts.is_null().arg_true()[0]
        raise InputError(
            f"The split column {column.name} holds '{column[row] or ''}' in {data.table[WHERE][row]}. "
            "Write train, val or test; to keep equal values together, use split=group."
        )
    return complete(data, spec, *(np.flatnonzero((parts == part).to_numpy()) for part in PARTS))


def _by_scaffold(data: Dataset, pool: np.ndarray, val: float, test: float) -> list[np.ndarray]:
    """OGB's method: scaffolds by size and then first row, both descending, fill the parts in turn."""
    scaffolds = _scaffolds(data)
    groups: dict[str, list[int]] = {}
    for index in pool.tolist():
        groups.setdefault(scaffolds[data.positions[index]], []).append(index)
    parts: list[list[int]] = [[], [], []]
    for group in sorted(groups.values(), key=lambda group: (len(group), group[0]), reverse=True):
        size = len(parts[0]) + len(group)
        if size <= (1 - val - test) * len(pool) + 1e-9:
            parts[0] += group
        else:
            parts[1 if size + len(parts[1]) <= (1 - test) * len(pool) + 1e-9 else 2] += group
    return [np.array(part, dtype=np.int64) for part in parts]


def _scaffolds(data: Dataset) -> list[str]:
    """The Murcko scaffold of each row of the input, kept beside the store."""
    table = data.store.content.table
    if SMILES not in table.columns:
        raise InputError(f"split=scaffold needs molecules, and {data.name} has no SMILES. Try split=group.")
    path = data.store.folder / "scaffolds.json"
    return read_json(derived_file(path, lambda staged: staged.write_text(json.dumps(_murcko(table[SMILES])))))


def _murcko(molecules: pl.Series) -> list[str]:
    chem = import_extra("rdkit.Chem", "chem", "split=scaffold")
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
    from rdkit.rdBase import BlockLogs

    scaffolds = []
    with BlockLogs():
        for row, smiles in enumerate(molecules.fill_null("")):
            if row % 1000 == 0:
                progress("Scaffolds", row, len(molecules))
            molecule = chem.MolFromSmiles(smiles)
            scaffolds.append(smiles if molecule is None else MurckoScaffoldSmiles(mol=molecule, includeChirality=True))
    return scaffolds
