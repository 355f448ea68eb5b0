"""Scaling and vocabularies for one set of columns: fitted once, then applied by name and value."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from graphtrain.data.chunks import EDGE_TYPE, NODE_TYPE, OF_TYPE, named, spelt_like
from graphtrain.data.graphs import Columns
from graphtrain.errors import InputError, listing
from graphtrain.events import log
from graphtrain.tasks import as_number, in_sorted_order

# Counts by what happened and to what.
Tally = Counter[tuple[str, str]]


class SparseRows(NamedTuple):
    """Row i holds values[i, k] in slot slots[i, k]: a one-hot column costs one entry, not many."""

    slots: np.ndarray  # int32 [rows, columns]
    values: np.ndarray  # float32 [rows, columns]
    width: int

    def dense(self, rows: np.ndarray) -> np.ndarray:
        out = np.zeros((len(rows), self.width), dtype=np.float32)
        starts = np.arange(len(rows))[:, None] * self.width
        out.reshape(-1)[self.slots.take(rows, axis=0) + starts] = self.values.take(rows, axis=0)
        return out


def side_by_side(parts: list[SparseRows]) -> SparseRows:
    starts = np.cumsum([0] + [part.width for part in parts]).tolist()
    slots = np.hstack([part.slots + start for part, start in zip(parts, starts, strict=False)])
    return SparseRows(slots, np.hstack([part.values for part in parts]), starts[-1])


@dataclass(frozen=True)
class Scaling:
    shift: float
    scale: float
    fill: float  # for an empty cell


@dataclass(frozen=True)
class Encoder:
    """The output is the scaled numbers, then a one-hot block for each categorical column."""

    numbers: dict[str, Scaling]
    categories: dict[str, list[str]]

    @staticmethod
    def fit(pieces: Iterable[Columns]) -> "Encoder":
        fitting = EncoderFit()
        for piece in pieces:
            fitting.add(piece)
        return fitting.finish(None)

    @property
    def names(self) -> list[str]:
        return [*self.numbers, *self.categories]

    @property
    def width(self) -> int:
        return len(self.numbers) + sum(map(len, self.categories.values()))

    def encode(self, columns: Columns, kind: str, tally: Tally) -> SparseRows:
        """`tally` counts the cells that were ("empty", column) or ("unseen", column)."""
        slots = np.zeros((len(columns), len(self.names)), dtype=np.int32)
        values = np.zeros(slots.shape, dtype=np.float32)
        if not len(columns):
            return SparseRows(slots, values, self.width)
        columns = self.match(columns, kind)
        for i, (name, scaling) in enumerate(self.numbers.items()):
            raw = columns.number(name).astype(np.float64)
            empty = np.isnan(raw)
            tally["empty", name] += int(empty.sum())
            slots[:, i] = i
            values[:, i] = (np.where(empty, scaling.fill, raw) - scaling.shift) / scaling.scale
        start = len(self.numbers)
        for i, (name, vocabulary) in enumerate(self.categories.items(), len(self.numbers)):
            codes = columns.code(name)
            index = category_indices(columns.categories[name], vocabulary)[codes]
            tally["empty", name] += int((codes < 0).sum())
            tally["unseen", name] += int(((codes >= 0) & (index < 0)).sum())
            slots[:, i], values[:, i] = start + np.maximum(index, 0), index >= 0
            start += len(vocabulary)
        return SparseRows(slots, values, self.width)

    def match(self, columns: Columns, kind: str) -> Columns:
        """`columns` under the names and in the kinds that were fitted."""
        if set(self.numbers) <= set(columns.number_names) and set(self.categories) <= set(columns.categories):
            return columns
        columns = _renamed(self._as_one_hot_or_category(columns), self.names)
        if missing := [name for name in self.names if name not in columns.names]:
            raise InputError(
                f"The model needs the {kind} features {listing(missing)}, but the data has "
                f"{listing(columns.names)}. Give it the columns that the model was trained on."
            )
        parsed = {}
        for name in [name for name in self.numbers if name in columns.categories]:
            words = columns.categories[name]
            if text := [word for word in words if as_number(word) is None]:
                raise InputError(f"The {kind} feature {name} was a number in training, but holds {listing(text, 3)}.")
            parsed[name] = np.array([*map(float, words), np.nan])[columns.code(name)]
        columns = columns.select([name for name in self.names if name not in parsed])
        return columns.join(Columns.of(len(columns), parsed)).as_categories(list(self.categories))

    def with_absent_types(self, columns: Columns) -> Columns:
        """HeteroData has no columns for a type that none of its graphs has."""
        if not any(OF_TYPE in name for name in self.names) or not (
            kinds := named(columns.categories, [NODE_TYPE, EDGE_TYPE])
        ):
            return columns
        present = {*columns.categories[kinds[0]], *(name.rpartition(OF_TYPE)[0] for name in columns.names)}
        absent = [name for name in self.names if OF_TYPE in name and name.rpartition(OF_TYPE)[0] not in present]
        return columns.join(Columns.of(len(columns), {name: np.full(len(columns), np.nan) for name in absent}))

    def _as_one_hot_or_category(self, columns: Columns) -> Columns:
        """One format's single integer label is another's one-hot vector."""
        if len(self.categories) == len(self.names) == 1 and _is_vector(columns.names) and len(columns.number_names) > 1:
            hot = columns.numbers
            if (
                _are_places(self.categories[self.names[0]], hot.shape[1])
                and np.isin(hot, (0, 1)).all()
                and (hot.sum(axis=1) == 1).all()
            ):
                return Columns.of(len(hot), texts={self.names[0]: pl.Series(hot.argmax(axis=1))})
        flags = [s.fill for s in self.numbers.values() if (s.shift, s.scale) == (0, 1)]
        was_one_hot = len(flags) == len(self.names) > 1 and abs(sum(flags) - 1) < 1e-9 and _is_vector(self.names)
        if was_one_hot and len(columns.categories) == len(columns.names) == 1:
            (words,) = columns.categories.values()
            if _are_places(words, len(flags)):
                index = np.array([*map(int, words), -1])[columns.codes[:, 0]]
                return Columns.of(len(columns), {name: index == i for i, name in enumerate(self.names)})
        return columns


class EncoderFit:
    """Gathers what an Encoder needs, a piece at a time."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.moments: list[tuple[np.ndarray, ...]] = []
        self.seen: dict[str, set[str]] = {}
        self.rows = 0

    def add(self, piece: Columns) -> None:
        self.names, self.rows = piece.number_names, self.rows + len(piece)
        values = piece.numbers.astype(np.float64)
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        beyond_binary = ((values != 0) & (values != 1) & ~np.isnan(values)).sum(axis=0)
        self.moments.append((count, mean, np.nansum((values - mean) ** 2, axis=0), beyond_binary))
        for name, vocabulary in piece.categories.items():
            used = np.flatnonzero(np.bincount(piece.code(name) + 1)[1:])
            self.seen.setdefault(name, set()).update(vocabulary[code] for code in used)

    def finish(self, categorical: list[str] | None) -> Encoder:
        """Leaves out columns that are wholly empty. With `categorical`, also ids that it does not name."""
        counts, means, squares, beyond_binary = np.array(self.moments).transpose(1, 0, 2)
        total = np.maximum(counts.sum(axis=0), 1)
        mean = (counts * means).sum(axis=0) / total
        deviation = np.sqrt((squares + counts * (means - mean) ** 2).sum(axis=0) / total)
        numbers = {}
        for i, name in enumerate(self.names):
            centre, spread = float(mean[i]), float(deviation[i])
            if beyond_binary[:, i].any():
                numbers[name] = Scaling(centre, spread if spread > 1e-7 * abs(centre) else 1.0, centre)
            elif counts[:, i].any():
                # Flags and one-hot columns are on a good scale already.
                numbers[name] = Scaling(0.0, 1.0, centre)
        ids = [name for name, values in self.seen.items() if len(values) > max(100, 0.9 * self.rows)]
        if ids := [name for name in ids if categorical is not None and not named([name], categorical)]:
            log.info(
                "Left out, since nearly every value differs, as ids do (dataset.categorical keeps them): %s",
                listing(ids),
            )
        return Encoder(
            numbers, {k: in_sorted_order(values) for k, values in self.seen.items() if values and k not in ids}
        )

    @property
    def empty(self) -> list[str]:
        counts = np.sum([count for count, *_ in self.moments], axis=0)
        return [name for name, count in (*zip(self.names, counts, strict=True), *self.seen.items()) if not count]


def category_indices(values: list[str], vocabulary: list[str]) -> np.ndarray:
    """Where each value lies in `vocabulary`, or -1. One more -1 at the end serves the code -1."""
    index = {_spelling(value): i for i, value in enumerate(vocabulary)} | {
        value: i for i, value in enumerate(vocabulary)
    }
    return np.array([*(index.get(value, index.get(_spelling(value), -1)) for value in values), -1])


def _spelling(value: str) -> str:
    """Formats differ in how they write 6 and true."""
    return value.lower() if value.lower() in ("true", "false") else value.removesuffix(".0")


def _are_places(values: list[str], width: int) -> bool:
    """Labels that start above 0 may have been shifted on their way to one-hot, as PyG does."""
    return "0" in values and set(values) <= set(map(str, range(width)))


def vector_names(names: list[str]) -> dict[str, list[str]]:
    vectors: dict[str, list[str]] = {}
    for name in names:
        if element := re.fullmatch(r"(.*)\[\d+\]", name):
            vectors.setdefault(element[1], []).append(name)
    return vectors


def _is_vector(names: list[str]) -> bool:
    return list(vector_names(names).values()) == [names]


def _renamed(columns: Columns, wanted: list[str]) -> Columns:
    """Match names whatever their case, and one unmatched vector with another of its length."""
    renames = spelt_like(columns.names, wanted)
    lacking = vector_names([name for name in wanted if name not in renames.values()])
    spare = vector_names([name for name in columns.names if renames[name] not in wanted])
    if len(lacking) == len(spare) == 1:
        ((needed, elements),), ((offered, candidates),) = lacking.items(), spare.items()
        if len(elements) == len(candidates):
            renames |= {name: needed + name.removeprefix(offered) for name in candidates}
    return columns.renamed(renames)
