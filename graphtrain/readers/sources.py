"""From what the user named to cleaned chunks, and to a store that is never stale."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from graphtrain.data.chunks import FOLDER, PROBLEM, SPLIT, WHERE, Chunk, clean
from graphtrain.data.store import STORE_FORMAT, Store, cached_store, open_store
from graphtrain.errors import InputError, listing
from graphtrain.files import file_digest, json_digest, scratch_folder, source_digest, writing
from graphtrain.readers import digits, download, graph_files, matrices, molecules, objects, ogb, records, tables, tu
from graphtrain.readers.archives import MAX_DEPTH, children, unpack
from graphtrain.schema import DatasetSpec, ReadOptions


class Format(NamedTuple):
    # The files that the reader would read; none if the path is not in this format.
    claim: Callable[[Path, ReadOptions], list[Path]]
    read: Callable[[Path, ReadOptions, Path], Iterator[Chunk]]


# In the order in which they are tried.
FORMATS = {
    "tu": Format(tu.claim, tu.read),
    "ogb": Format(ogb.claim, ogb.read),
    "tables": Format(tables.claim, tables.read),
    "jsonl": Format(records.claim, records.read),
    "sdf": Format(molecules.claim_sdf, molecules.read_sdf),
    "smiles": Format(molecules.claim_smiles, molecules.read_smiles),
    "matrices": Format(matrices.claim, matrices.read),
    "graph_files": Format(graph_files.claim, graph_files.read),
}


def open_source(spec: DatasetSpec, node_ids: bool = False) -> tuple[str, Store]:
    """The name to show for the data, and its store."""
    options = spec.read_options()
    if spec.format == "packed":
        return spec.name or "the packed graphs", open_store(Path(spec.path or ""))
    if spec.pyg_class and not spec.path:
        return spec.pyg_class, store_objects(objects.build_pyg_dataset(spec.pyg_class, spec.args), options, node_ids)
    if spec.name == "digits" and not spec.path:
        return "digits", cached_store(
            _key(options, "digits"), lambda: [clean(chunk, options) for chunk in digits.read()]
        )
    if not spec.path and not spec.name:
        raise InputError("Name the data: dataset.path=PATH, or dataset=tu dataset.name=NAME.")
    path = Path(spec.path) if spec.path else download.locate(spec.name or "", spec.url)
    paths = [path, Path(spec.test_path)] if spec.test_path else [path]
    # One label file cannot serve both.
    choices = [options, options.but(label_file=None)]

    def read() -> Iterator[Chunk]:
        for chunk in read_path(path, options):
            yield (replace(chunk, table=chunk.table.drop(SPLIT, strict=False)) if spec.test_path else chunk)
        for chunk in read_path(paths[1], choices[1]) if spec.test_path else ():
            yield replace(chunk, table=chunk.table.with_columns(pl.lit("test").alias(SPLIT)))

    contents = [_content(file, choice) for file, choice in zip(paths, choices, strict=False)]
    return spec.name or str(path), cached_store(_key(options, contents), read, node_ids)


def store_objects(graphs: Any, options: ReadOptions, node_ids: bool = False) -> Store:
    chunks = list(read_objects(graphs, options))
    content = hashlib.sha256()
    for chunk in chunks:
        node, edge = chunk.graphs.node, chunk.graphs.edge
        for array in (
            chunk.graphs.node_ptr,
            chunk.graphs.edge_ptr,
            chunk.graphs.edges,
            node.numbers,
            node.codes,
            edge.numbers,
            edge.codes,
        ):
            content.update(array.tobytes())
        content.update(
            repr(
                (node.names, node.categories, edge.names, edge.categories, chunk.source, chunk.table.write_csv())
            ).encode()
        )
        if node_ids and chunk.node_ids is not None:
            content.update(chunk.node_ids.to_frame().write_csv().encode())
    return cached_store(_key(options, content.hexdigest()), lambda: chunks, node_ids)


def read_objects(graphs: Any, options: ReadOptions) -> Iterator[Chunk]:
    with scratch_folder() as scratch:
        for chunk in objects.read(graphs, options, scratch):
            yield _in_folder(clean(chunk, options), Path.cwd())


def read_path(path: Path, options: ReadOptions) -> Iterator[Chunk]:
    _require(path)
    with scratch_folder() as scratch:
        if not _is_zip(path):
            yield from _read_folder_or_file(path, options, scratch)
            return
        unpacked = scratch / "zip"
        unpacked.mkdir()
        unpack(path, unpacked)
        # Messages should name the zip, not the place where it was unpacked.
        try:
            for chunk in _read_folder_or_file(unpacked, options, scratch):
                places = pl.col(WHERE, PROBLEM, FOLDER).str.replace_all(str(unpacked), str(path), literal=True)
                yield replace(chunk, table=chunk.table.with_columns(places))
        except InputError as error:
            raise InputError(str(error).replace(str(unpacked), str(path))) from error


def _read_folder_or_file(path: Path, options: ReadOptions, scratch: Path) -> Iterable[Chunk]:
    reader, root, _ = _detect(path, options)
    is_empty = True
    with writing(scratch):
        for chunk in reader.read(root, options, scratch):
            is_empty = False
            yield _in_folder(clean(chunk, options), root if root.is_dir() else root.parent)
    if is_empty:
        raise InputError(f"{path} holds no graphs.")


def _in_folder(chunk: Chunk, folder: Path) -> Chunk:
    if FOLDER in chunk.table.columns:
        return chunk
    return replace(chunk, table=chunk.table.with_columns(pl.lit(str(folder.absolute())).alias(FOLDER)))


def _detect(path: Path, options: ReadOptions) -> tuple[Format, Path, list[Path]]:
    """The format, the path to read, and the files that it will read."""
    root = path
    for _ in range(MAX_DEPTH):
        inside = children(root) if root.is_dir() else []
        # A zip often holds one folder, or one file.
        is_wrapper = len(inside) == 1 and inside[0].name != "raw" and not tables.claim(root, options)
        if not is_wrapper:
            break
        root = inside[0]
    for name, reader in FORMATS.items():
        if options.format in (None, name) and (files := reader.claim(root, options)):
            return reader, root, files
    if options.format in ("smiles", "sdf", "jsonl") and root.is_file():
        return FORMATS[options.format], root, [root]
    if _is_zip(root):
        raise InputError(f"{root} is a zip inside a zip or folder, which is not opened. Name the inner zip itself.")
    found = f" It holds: {listing(file.name for file in inside)}." if root.is_dir() else ""
    raise InputError(
        f"{path} is not in "
        f"{f'the format {options.format}' if options.format else 'a format that graphtrain knows'}.{found} "
        f"docs/formats.md shows each format: {listing(FORMATS)}."
    )


def _content(path: Path, options: ReadOptions) -> list[tuple[str, str]]:
    """The name and hash of every file that reading `path` depends on."""
    _require(path)
    try:
        if _is_zip(path):
            files = [path, *([Path(options.label_file)] if options.label_file else [])]
        else:
            files = _detect(path, options)[2]
        return [(str(file.absolute()), file_digest(file)) for file in files]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _key(options: ReadOptions, content: object) -> str:
    """Covers the code that reads too, so that a corrected reader never serves an old store."""
    package = Path(__file__).parents[1]
    rdkit = None
    with suppress(importlib.metadata.PackageNotFoundError):
        rdkit = importlib.metadata.version("rdkit")
    code = source_digest(package / "readers", package / "data")
    return json_digest([STORE_FORMAT, code, rdkit, options.model_dump(), content])


def _require(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")


def _is_zip(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".zip"
