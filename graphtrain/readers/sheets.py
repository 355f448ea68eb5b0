"""A table in CSV, TSV, Parquet or Excel, read in pieces with every cell as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from graphtrain.data.chunks import WHERE, find_column, plain_name
from graphtrain.errors import InputError, listing
from graphtrain.readers import delimited
from graphtrain.readers.archives import open_zip, suffix
from graphtrain.readers.decimals import with_decimal_points
from graphtrain.readers.delimited import ROW
from graphtrain.schema import ReadOptions
from graphtrain.spreadsheet import unescaped

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".txt", ".tab", ".parquet", *WORKBOOKS)
# The usual names for each role, the most telling first.
ROLES = {
    "graph": ("graph_id", "graphid", "graph", "gid", "graph_name", "graph_idx", "graph_index"),
    "node": ("node_id", "nodeid", "node", "nid", "vertex_id", "vertex", "id", "name"),
    "source": ("src_id", "source_id", "source", "src", "from", "from_id", "source_node", "from_node", "node1", "u"),
    "target": (
        "dst_id",
        "target_id",
        "target",
        "dst",
        "to",
        "to_id",
        "target_node",
        "to_node",
        "destination",
        "node2",
        "v",
    ),
    "weight": ("weight", "edge_weight", "weights"),
    "smiles": ("smiles", "canonical_smiles", "isomeric_smiles", "smi", "mol"),
}
_HEADER_WORDS = {"label", "id", *ROLES["graph"], *ROLES["source"][:5], *ROLES["smiles"][:3]}
_ROWS_AT_ONCE = 500_000


class Sheet:
    def __init__(self, path: Path, options: ReadOptions, tab: str | None = None) -> None:
        self.path, self.options = path, options
        self.name = str(path) if tab is None else f"{path} (sheet {tab})"
        self.delimiter = "\t"
        self._cells: pl.DataFrame | None = None
        if suffix(path) == ".parquet":
            self._header_row, header = 0, list(parquet_schema(path))
        else:
            if suffix(path) in WORKBOOKS:
                self._cells = _read_tab(path, tab)
                rows = [(row[0], [cell or "" for cell in row[1:]]) for row in self._cells.head(60).rows()]
            else:
                self.delimiter, rows = delimited.sample(path, options.encoding, options.delimiter)
            if not rows:
                raise InputError(f"{self.name} is empty.")
            self._header_row, header = _find_header(rows)
        # Names that start with two underscores are ours.
        self.columns = [name.strip().lstrip("_") or f"unnamed_{i}" for i, name in enumerate(header)]
        if repeated := [name for name, count in Counter(map(plain_name, self.columns)).items() if count > 1]:
            raise InputError(f"{self.name} has more than one column called {listing(repeated)}. Rename one.")

    def find(self, role: str, also: Sequence[str] = ()) -> str | None:
        """The column that plays `role`: the one the user named, or one with a usual name."""
        by_plain_name = {plain_name(name): name for name in self.columns}
        chosen = getattr(self.options.columns, role)
        if chosen is not None and plain_name(chosen) in by_plain_name:
            return by_plain_name[plain_name(chosen)]
        if chosen is not None and self.options.columns.binding and not also:
            return find_column(chosen, self.columns, f"For {self.name}, dataset.columns.{role}")
        return next((by_plain_name[name] for name in (*ROLES[role], *also) if name in by_plain_name), None)

    def require(self, role: str, also: Sequence[str] = ()) -> str:
        if column := self.find(role, also):
            return column
        raise InputError(
            f"{self.name} has no {role} column (such as {listing(ROLES[role][:3])}); its columns are "
            f"{listing(self.columns)}. Name it with dataset.columns.{role}=NAME."
        )

    def pieces(self, verbatim: Sequence[str] = ()) -> Iterator[pl.DataFrame]:
        """ROW and the columns. In the columns `verbatim`, nothing is read as a number."""
        if suffix(self.path) == ".parquet":
            for piece in parquet_pieces(self.path, _ROWS_AT_ONCE):
                cells = [
                    as_text(c, self.name).alias(name) for c, name in zip(piece.drop(ROW), self.columns, strict=True)
                ]
                yield pl.DataFrame([piece[ROW], *cells])
            return
        if self._cells is not None:
            raw = iter([self._cells.filter(pl.col(ROW) > self._header_row)])
        else:
            raw = delimited.cells(self.path, self.options.encoding, self.delimiter, len(self.columns), self._header_row)
        others = [name for name in self.columns if name not in verbatim]
        for piece in raw:
            piece.columns = [ROW, *self.columns]
            piece = delimited.tidy(piece)
            if self._cells is None:
                piece = unescaped(piece)
            yield with_decimal_points(piece, others, self.delimiter, self.options.decimal, self.name)

    def with_places(self, piece: pl.DataFrame) -> pl.DataFrame:
        """`piece` as rows of a graph table."""
        return piece.with_columns((pl.lit(f"{self.name}, row ") + pl.col(ROW).cast(pl.String)).alias(WHERE)).drop(ROW)


def _find_header(rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The header's row number and cells. What stands above it is a title."""
    width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
    filled = max(sum(map(bool, row)) for _, row in rows if len(row) == width)
    # The header of a written index is empty.
    full = [
        (number, row)
        for number, row in rows
        if len(row) >= width and sum(map(bool, row)) >= max(filled - 1, min(filled, 2))
    ]
    known = [
        (n, row)
        for n, row in rows[:10]
        if _HEADER_WORDS & set(map(plain_name, row)) and sum(map(bool, row)) >= min(filled, 2)
    ]
    return (known or full)[0]


def tab_names(path: Path) -> list[str]:
    import fastexcel

    if suffix(path) != ".xls":
        with open_zip(path):
            pass
    try:
        return fastexcel.read_excel(path).sheet_names
    except fastexcel.FastExcelError as error:
        raise InputError(f"{path} is damaged or is not a workbook: {error}") from error


def _read_tab(path: Path, tab: str | None) -> pl.DataFrame:
    import fastexcel

    tab = tab or tab_names(path)[0]
    try:
        sheet = fastexcel.read_excel(path).load_sheet(tab, header_row=None, skip_rows=0, dtypes="string")
    except fastexcel.FastExcelError as error:
        raise InputError(f"Cannot read the sheet {tab} of {path}: {error}") from error
    frame = sheet.to_polars().with_row_index(ROW, 1).cast({ROW: pl.Int64})
    return delimited.tidy(frame) if frame.width > 1 else frame


def _scan_parquet(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def parquet_schema(path: Path) -> pl.Schema:
    try:
        return _scan_parquet(path).collect_schema()
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"{path} is truncated or is not Parquet: {error}") from error


def parquet_pieces(path: Path, rows: int) -> Iterator[pl.DataFrame]:
    try:
        total = _scan_parquet(path).select(pl.len()).collect().item()
        for start in range(0, max(total, 1), rows):
            piece = _scan_parquet(path).slice(start, rows).collect()
            yield piece.with_row_index(ROW, start + 1).cast({ROW: pl.Int64})
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def as_text(column: pl.Series, file: str) -> pl.Series:
    try:
        if isinstance(column.dtype, pl.List | pl.Array):
            return "[" + column.cast(pl.List(pl.String)).list.eval(pl.element().fill_null("nan")).list.join(",") + "]"
        text = column.cast(pl.String)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The column {column.name} of {file} has the type {column.dtype}, which is no feature. Remove it."
        ) from error
    # pandas stores whole numbers as floats once one is missing.
    return text.str.strip_suffix(".0") if column.dtype.is_float() else text.replace("", None)
