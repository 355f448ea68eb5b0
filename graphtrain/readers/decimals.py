"""Numbers written with a decimal comma or with thousands separators."""

import polars as pl

from graphtrain.data.cells import is_blank
from graphtrain.data.chunks import plain_name
from graphtrain.errors import InputError
from graphtrain.readers.delimited import ROW

_COMMA_DECIMAL = r"^[+-]?(\d+|[1-9]\d{0,2}([. \u00a0\u202f']\d{3})+)(,\d+)?([eE][+-]?\d+)?$"
_COMMA_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"
_VECTOR_NAMES = ("feat", "feats", "features", "node_feat", "edge_feat", "edge_attr")
_SPACES = r"[ \u00a0\u202f']"


def with_decimal_points(
    frame: pl.DataFrame, columns: list[str], delimiter: str, decimal: str | None, file: str
) -> pl.DataFrame:
    """`columns` with their numbers in plain form. A number that reads two ways is an error."""
    marked = [name for name in columns if frame[name].str.contains_any([",", "\u2212"]).any()]
    if not marked and decimal != ",":
        return frame
    frame = frame.with_columns(pl.col(marked).str.replace(r"^\u2212([\d.,]+)$", "-$1"))
    styles = {name: _styles(frame[name]) for name in marked if frame[name].str.contains(",").any()}
    if decimal is None and not any(styles.values()):
        return frame
    is_comma_file = {","} in styles.values() and delimiter != ","
    for name in columns:
        column = frame[name]
        style = styles[name] if name in styles else _styles(column)
        if decimal is not None:
            style &= {decimal}
        elif name not in styles:
            # In a file of decimal commas, 1.234 may be a thousand.
            if not (is_comma_file and len(style) == 2 and column.str.contains(".", literal=True).any()):
                continue
        elif "," in style and (delimiter == "," or plain_name(name) in _VECTOR_NAMES):
            # "1,5" may also be a vector of two.
            if delimiter == "," and plain_name(name) in _VECTOR_NAMES:
                continue
            style = {",", "."}
        elif "," in style and (delimiter == ";" or is_comma_file):
            style = {","}
        if len(style) == 2:
            row = column.str.contains("[.,]").arg_true()[0]
            raise InputError(
                f"{file}, row {frame[ROW][row]} has '{column[row]}' in {name}, which can be read in two ways. "
                "Say which mark is the decimal one: dataset.decimal=, or dataset.decimal=."
            )
        if style == {","}:
            plain = column.str.replace_all(rf"\.|{_SPACES}", "").str.replace(",", ".", literal=True)
        elif style == {"."}:
            plain = column.str.replace_all(",", "", literal=True)
        else:
            continue
        frame = frame.with_columns(column.zip_with(is_blank(column), plain))
    return frame


def _styles(column: pl.Series) -> set[str]:
    """The decimal marks under which every cell is a number."""
    written = column.filter(~is_blank(column))
    is_plain = written.cast(pl.Float64, strict=False).is_not_null()
    fits = {",": written.str.contains(_COMMA_DECIMAL), ".": is_plain | written.str.contains(_COMMA_THOUSANDS)}
    return {mark for mark, cells in fits.items() if cells.all()}
