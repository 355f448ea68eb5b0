"""Deciding what a column of text holds: numbers, vectors of numbers or categories."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from graphtrain.data.chunks import named, vector_columns
from graphtrain.data.graphs import Columns
from graphtrain.errors import InputError

# Among numbers these mean an empty cell. Among text they are text: NA is sodium, or Namibia.
_NO_VALUE = ["na", "n/a", "#n/a", "null", "none", "-", "?", "."]
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf))"
_VECTOR = rf"^\[\s*{_NUMBER}\s*\]$|^[\[(]?\s*{_NUMBER}(?:(?:\s*[,;]\s*|\s+){_NUMBER})+\s*[\])]?$"


def is_blank(text: pl.Series) -> pl.Series:
    return text.is_null() | text.str.to_lowercase().is_in(_NO_VALUE)


@dataclass(frozen=True)
class Census:
    """What the cells of one column look like. The censuses of a column's pieces add up."""

    numbers: int = 0
    vectors: int = 0
    words: int = 0
    vector_width: int = 0

    @classmethod
    def of(cls, text: pl.Series) -> Self:
        is_number = text.cast(pl.Float64, strict=False).is_not_null()
        # Each distinct text is looked at once.
        others = text.filter(text.is_not_null() & ~is_number).alias("text")
        distinct = others.unique(maintain_order=True)
        distinct = distinct.filter(~is_blank(distinct))
        is_vector = distinct.str.contains(_VECTOR)
        vectors, words = (
            int(others.is_in(distinct.filter(kind).implode()).sum()) if kind.any() else 0
            for kind in (is_vector, ~is_vector)
        )
        width = distinct.filter(is_vector)[:1].str.count_matches(_NUMBER)[0] if vectors else 0
        return cls(int(is_number.sum()), vectors, words, width)

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.numbers + other.numbers,
            self.vectors + other.vectors,
            self.words + other.words,
            self.vector_width or other.vector_width,
        )

    def kind(self, name: str, categorical: list[str]) -> str:
        """One of number, vector and category. A few words among numbers are mistakes."""
        if self.vectors and not self.numbers and not self.words:
            return "vector"
        if named([name], categorical) or self.words >= max(1, self.numbers + self.vectors):
            return "category"
        return "number"


def to_numbers(text: pl.Series) -> np.ndarray:
    """Empty cells become NaN. A written NaN becomes infinite, and so is rejected."""
    return text.cast(pl.Float64, strict=False).fill_nan(np.inf).fill_null(np.nan).to_numpy()


def to_columns(
    frame: pl.DataFrame, census: dict[str, Census], categorical: list[str]
) -> tuple[Columns, dict[int, str]]:
    """The columns that `census` lists, and what is wrong with each row that is wrong."""
    numbers: dict[str, np.ndarray] = {}
    texts: dict[str, pl.Series] = {}
    problems: dict[int, str] = {}
    for name, cells in census.items():
        kind = cells.kind(name, categorical)
        if kind == "category":
            texts[name] = frame[name]
        elif kind == "number":
            numbers[name] = to_numbers(frame[name])
            for row in (
                np.flatnonzero(np.isnan(numbers[name]) & ~is_blank(frame[name]).to_numpy()).tolist()
                if cells.words or cells.vectors
                else ()
            ):
                problems[row] = (
                    f"its {name} is '{frame[name][row]}' among numbers; "
                    f"for categories, set dataset.categorical=[{name}]"
                )
        else:
            lists, width = frame[name].str.extract_all(_NUMBER), cells.vector_width
            lengths = lists.list.len().fill_null(0).to_numpy()
            for row in np.flatnonzero((lengths != width) & (lengths > 0)).tolist():
                problems[row] = f"its {name} has {lengths[row]} values where others have {width}"
            elements = [to_numbers(lists.list.get(i, null_on_oob=True)) for i in range(width)]
            numbers |= vector_columns(name, np.stack(elements, axis=1))
    columns = Columns.of(frame.height, numbers, texts)
    for row, column in np.argwhere(np.isinf(columns.numbers)).tolist():
        problems[row] = f"its {columns.number_names[column]} is NaN or infinite; an empty cell would be imputed"
    return columns, problems


def typed_columns(frame: pl.DataFrame, categorical: list[str], places: pl.Series) -> Columns:
    """Columns of the graph table. `places` says where each row came from."""
    census = {column.name: Census.of(column) for column in frame}
    columns, problems = to_columns(frame, census, categorical)
    for row, problem in problems.items():
        raise InputError(f"A graph feature is wrong in {places[row]}: {problem}.")
    return columns
