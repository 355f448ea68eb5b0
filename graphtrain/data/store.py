"""The store: cleaned graphs on disk, as flat memory-mapped arrays. It knows no label or split."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from filelock import FileLock

from graphtrain.data.chunks import Chunk, Source, spelt_like, user_columns
from graphtrain.data.graphs import Columns, Graphs, offsets
from graphtrain.errors import InputError, listing
from graphtrain.events import log, progress
from graphtrain.files import cache_folder, check_format, file_digest, json_digest, read_json, write_json, writing

STORE_FORMAT = 1
_TABLE, _NODE_IDS = "table.parquet", "node_ids.parquet"
_ARRAYS = {
    "node_counts": np.int64,
    "edge_counts": np.int64,
    "edges": np.int32,
    "node_numbers": np.float32,
    "node_codes": np.int32,
    "edge_numbers": np.float32,
    "edge_codes": np.int32,
}


class DamagedStore(InputError):
    pass


@dataclass(frozen=True)
class Store:
    folder: Path
    content: Chunk
    # Covers the arrays and their column names, and so not the way the source was saved.
    digest: str


def cached_store(key: str, read: Callable[[], Iterable[Chunk]], node_ids: bool = False) -> Store:
    """The store for `key`, packed from `read()` unless a sound one is there. Only links need `node_ids`."""
    folder = cache_folder("stores") / (key[:32] + "_ids" * node_ids)
    with ExitStack() as stack:
        with writing(folder):
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
        if folder.exists():
            try:
                return open_store(folder)
            except DamagedStore as error:
                log.warning("%s Packing it again.", error)
                shutil.rmtree(folder)
        # The lock is ours, so a staging folder can only be left from a killed process.
        staged = folder.with_suffix(".part")
        shutil.rmtree(staged, ignore_errors=True)
        stack.callback(shutil.rmtree, staged, ignore_errors=True)
        with writing(folder):
            staged.mkdir()
            _pack(read(), staged, node_ids)
            staged.rename(folder)
        return open_store(folder)


def open_store(folder: Path) -> Store:
    try:
        meta = read_json(folder / "store.json")
    except InputError as error:
        raise DamagedStore(f"The packed store is damaged: {error}") from error
    check_format(meta.get("format"), STORE_FORMAT, folder)
    if meta.pop("checksum", None) != json_digest(meta):
        raise DamagedStore(f"The packed store's file {folder / 'store.json'} is damaged.")
    for name, digest in meta["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise DamagedStore(f"The packed store's file {folder / name} is damaged.")

    arrays = {name: _mapped(folder / name, dtype, meta["shapes"][name]) for name, dtype in _ARRAYS.items()}
    node, edge = (
        Columns(arrays[f"{kind}_numbers"], meta[kind]["numbers"], arrays[f"{kind}_codes"], meta[kind]["categories"])
        for kind in ("node", "edge")
    )
    graphs = Graphs(offsets(arrays["node_counts"]), offsets(arrays["edge_counts"]), arrays["edges"], node, edge)
    table = _read_table(folder / _TABLE)
    ids = _read_table(folder / _NODE_IDS).to_series() if _NODE_IDS in meta["files"] else None
    content = Chunk(graphs, table, Source(**meta["source"]), {}, meta["merged_edges"], meta["one_way_edges"], ids)
    return Store(folder, content, json_digest([[meta["files"][name] for name in _ARRAYS], meta["node"], meta["edge"]]))


def _read_table(path: Path) -> pl.DataFrame:
    with path.open("rb") as file:
        return pl.read_parquet(file)


def _mapped(path: Path, dtype: Any, shape: list[int]) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r", shape=tuple(shape)))


class _SharedColumns:
    """Brings the columns of every chunk to one order and one vocabulary."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.numbers: list[str] = []
        self.vocabularies: dict[str, dict[str, int]] = {}
        self.rows = 0

    def conform(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        if self.rows == 0:
            self.numbers = columns.number_names
            self.vocabularies = {name: {} for name in columns.categories}
        if len(columns) == 0:
            return np.empty((0, len(self.numbers))), np.empty((0, len(self.vocabularies)))
        expected = [*self.numbers, *self.vocabularies]
        columns = columns.renamed(spelt_like(columns.names, expected)).as_categories(list(self.vocabularies))
        if set(columns.names) != set(expected) or set(columns.number_names) != set(self.numbers):
            raise InputError(
                f"The {self.kind} features change within the data: first the numbers {listing(self.numbers)} and "
                f"the categories {listing(self.vocabularies)}, then the numbers {listing(columns.number_names)} "
                f"and the categories {listing(columns.categories)}. Give all graphs the same features, or settle "
                "them with dataset.categorical and dataset.ignore."
            )
        columns = columns.select(expected)
        codes = np.empty_like(columns.codes)
        for i, (name, known) in enumerate(self.vocabularies.items()):
            shared = [known.setdefault(value, len(known)) for value in columns.categories[name]]
            codes[:, i] = np.array([*shared, -1])[columns.codes[:, i]]
        self.rows += len(columns)
        return columns.numbers, codes

    def describe(self) -> dict[str, Any]:
        return {"numbers": self.numbers, "categories": {k: list(v) for k, v in self.vocabularies.items()}}


def _pack(chunks: Iterable[Chunk], folder: Path, keeps_ids: bool) -> None:
    node, edge = _SharedColumns("node"), _SharedColumns("edge")
    shapes = {name: [0] for name in _ARRAYS}
    tables: list[pl.DataFrame] = []
    ids: list[pl.Series] = []
    sources, merged, one_way = [], 0, 0
    for chunk in chunks:
        graphs = chunk.graphs
        arrays = (np.diff(graphs.node_ptr), np.diff(graphs.edge_ptr), graphs.edges)
        arrays += (*node.conform(graphs.node), *edge.conform(graphs.edge))  # type: ignore[assignment]
        for (name, dtype), array in zip(_ARRAYS.items(), arrays, strict=True):
            with (folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(array, dtype).tobytes())
            shapes[name] = [shapes[name][0] + len(array), *array.shape[1:]]
        tables.append(
            chunk.table.rename(spelt_like(user_columns(chunk.table), user_columns(tables[0]) if tables else []))
        )
        sources.append(chunk.source)
        if keeps_ids:
            ids.append(chunk.ids_of_nodes(np.arange(len(graphs.node))).alias("id"))
        merged, one_way = merged + chunk.merged_edges, one_way + chunk.one_way_edges
        progress("Reading", 0, None, f"{shapes['node_counts'][0]:,} graphs")
    frames = {_TABLE: pl.concat(tables, how="diagonal_relaxed")} | (
        {_NODE_IDS: pl.concat(ids).to_frame()} if ids else {}
    )
    for name, frame in frames.items():
        with (folder / name).open("wb") as file:
            frame.write_parquet(file)
    source = asdict(sources[0]) | {
        "notes": list(dict.fromkeys(note for source in sources for note in source.notes)),
        "ignored": list(dict.fromkeys(name for source in sources for name in source.ignored)),
        "weight": next((source.weight for source in sources if source.weight), None),
    }
    meta = {
        "format": STORE_FORMAT,
        "source": source,
        "shapes": shapes,
        "node": node.describe(),
        "edge": edge.describe(),
        "merged_edges": merged,
        "one_way_edges": one_way,
        "files": {name: file_digest(folder / name) for name in (*_ARRAYS, *frames)},
    }
    write_json(folder / "store.json", meta | {"checksum": json_digest(meta)})
