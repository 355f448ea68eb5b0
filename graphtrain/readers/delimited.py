"""Splitting delimited text into cells, with the line that each row came from."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from graphtrain.errors import InputError
from graphtrain.readers import text

ROW = "__row"
_ROWS_AT_ONCE = 100_000
_SAMPLE_LINES = 60


def sample(path: Path, encoding: str | None, delimiter: str | None) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and the first rows that are not blank, each with its last line's number."""
    head = list(islice(text.lines(path, encoding), _SAMPLE_LINES))
    candidates = [{"tab": "\t", "\\t": "\t"}.get(delimiter, delimiter)] if delimiter else [",", ";", "\t", "|"]
    if len(candidates[0]) != 1:
        raise InputError(f"dataset.delimiter={delimiter} must be one character, or tab.")

    def rows(candidate: str) -> list[tuple[int, list[str]]]:
        reader = _reader(iter(head), candidate, strict=False)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]

    def regularity(candidate: str) -> tuple[int, int]:
        widths = Counter(len(row) for _, row in rows(candidate) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    best = max(candidates, key=regularity)
    return best, rows(best)


def cells(path: Path, encoding: str | None, delimiter: str, width: int, skip_lines: int) -> Iterator[pl.DataFrame]:
    """Pieces with ROW and the text columns "0", "1", ...; a row of another width is an error."""
    schema = {str(i): pl.String for i in range(width)}
    blocks, line = text.blocks(path, encoding), skip_lines
    first = next(blocks, "").split("\n", skip_lines)[-1]
    for block in chain([first], blocks):
        count = block.count("\n")
        # Polars is many times faster, but forgives short rows and is strict about stray quotes.
        if '"' in block or block.count(delimiter) != count * (width - 1):
            break
        try:
            frame = pl.read_csv(
                block.encode(), has_header=False, separator=delimiter, schema=schema, raise_if_empty=False
            )
        except pl.exceptions.PolarsError:
            break
        if frame.height != count:
            break
        yield frame.with_row_index(ROW, line + 1).cast({ROW: pl.Int64})
        line += count
    else:
        return

    reader = _reader(chain.from_iterable(map(io.StringIO, chain([block], blocks))), delimiter, strict=True)
    rows: list[list[object]] = []
    while True:
        start = line + reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{path}, row {start} cannot be read: {error}. Check its quotes.") from error
        if row is None or len(rows) * width >= 10 * _ROWS_AT_ONCE:
            yield pl.DataFrame(rows, schema={ROW: pl.Int64, **schema}, orient="row")
            rows = []
        if row is None:
            return
        if "".join(row).strip():
            if len(row) < width or "".join(row[width:]).strip():
                raise InputError(
                    f"{path}, row {start} has {len(row)} values where {width} are expected. The file may be "
                    f"truncated, or a value that holds {delimiter!r} lacks its quotes. Correct that row."
                )
            rows.append([start, *row[:width]])


def _reader(lines: Iterator[str], delimiter: str, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), text.BLOCK_CHARACTERS))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def read_bare(path: Path, encoding: str | None) -> pl.DataFrame:
    """A comma-separated file with no header, as ROW and text columns."""
    _, rows = sample(path, encoding, ",")
    width = len(rows[0][1]) if rows else 1
    return pl.concat([tidy(piece) for piece in cells(path, encoding, ",", width, 0)])


def tidy(frame: pl.DataFrame) -> pl.DataFrame:
    """Cells without the space around them, empty ones as null, and no blank rows."""
    frame = frame.with_columns(pl.exclude(ROW).str.strip_chars())
    frame = frame.with_columns(pl.col(c.name).replace("", None) for c in frame.drop(ROW) if (c == "").any())
    if not all(column.has_nulls() for column in frame.drop(ROW)):
        return frame
    return frame.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))


def as_numbers(frame: pl.DataFrame, path: Path, dtype: type[pl.DataType]) -> pl.DataFrame:
    """The cells of a bare file as numbers."""
    numbers = frame.drop(ROW).cast(dtype, strict=False)
    for column in numbers:
        if column.has_nulls():
            row = column.is_null().arg_true()[0]
            kind = "a whole number" if dtype.is_integer() else "a number"
            raise InputError(
                f"{path}, row {frame[ROW][row]} has '{frame[column.name][row] or ''}' where {kind} is expected. "
                "The file may be truncated; correct that row."
            )
    return numbers
