"""Finding the files of a folder or zip, within stated limits."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from graphtrain.errors import InputError
from graphtrain.files import writing

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_RATIO = 500  # of unpacked to packed size, beyond SMALL_BYTES
SMALL_BYTES = 100 * 2**20
MAX_MEMBERS = 1_000_000
MAX_DEPTH = 8


def check_unpacked_size(path: Path, unpacked: int) -> None:
    if unpacked > min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_RATIO * path.stat().st_size)):
        raise InputError(
            f"{path} unpacks to more than the limit ({MAX_UNPACKED_BYTES >> 30} GiB, or {MAX_RATIO} "
            "times its own size). If you trust it, unpack it yourself and name the result."
        )


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Also for workbooks and .npz files. zipfile reads no more than a member's stated size."""
    try:
        with zipfile.ZipFile(path) as archive:
            if len(archive.infolist()) > MAX_MEMBERS:
                raise InputError(f"{path} has more than the limit of {MAX_MEMBERS:,} members.")
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{path} is truncated, damaged or encrypted ({error}). Get a new copy.") from error


def unpack(path: Path, target: Path) -> None:
    with open_zip(path) as archive:
        for member in archive.infolist():
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts or re.match(r"[A-Za-z]:", str(name)):
                raise InputError(f"{path} has the member '{member.filename}', which points outside the zip. Remove it.")
            if len(name.parts) > MAX_DEPTH:
                raise InputError(f"{path} nests folders deeper than the limit of {MAX_DEPTH}: {name}.")
            if not member.is_dir():
                with writing(target / name):
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, (target / name).open("wb") as copy:
                        shutil.copyfileobj(source, copy)


def natural_order(name: object) -> list[tuple[int, str]]:
    """A sort key under which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", str(name))
    return [(int(part), part) if i % 2 else (0, part) for i, part in enumerate(parts)]


def children(folder: Path) -> list[Path]:
    """What a person would see in a folder, without the litter of editors and archivers."""
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))
    return sorted(visible, key=lambda path: natural_order(path.name))


def files_below(folder: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    for path in children(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and depth > 1:
            yield from files_below(path, depth - 1)


def suffix(path: Path) -> str:
    """The ending that names the format: .csv for a.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
