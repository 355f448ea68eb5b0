"""CSV that is safe to open in a spreadsheet, and the way back."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from graphtrain.errors import InputError
from graphtrain.files import atomic

# Text that already starts with our mark gets one more, so that undoing is exact.
_FORMULA = r"^'*[=+\-@\t\r]"
_HARMLESS = r"^[+-]((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?)?$"


def escaped(frame: pl.DataFrame) -> pl.DataFrame:
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_HARMLESS)
    return frame.with_columns(pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text))


def unescaped(frame: pl.DataFrame) -> pl.DataFrame:
    marked = [c.name for c in frame if c.dtype == pl.String and c.str.starts_with("'").any()]
    return frame.with_columns(pl.col(marked).str.replace(r"^'('*[=+\-@\t\r])", "$1"))


def write_csv(path: Path, pieces: Iterable[pl.DataFrame]) -> None:
    with atomic(path) as staged, staged.open("wb") as file:
        for i, piece in enumerate(pieces):
            file.write(escaped(piece).write_csv(include_header=i == 0).encode())


def read_csv(path: Path, as_text: bool = False) -> pl.DataFrame:
    """A file that `write_csv` wrote."""
    try:
        return unescaped(pl.read_csv(path.read_bytes(), infer_schema_length=0 if as_text else None))
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
