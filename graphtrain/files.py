"""Writing files so that a crash leaves either the old content or the new."""

import hashlib
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from graphtrain.errors import InputError, RunError

# A scratch folder this old was left by a process that was killed.
_ABANDONED_SECONDS = 7 * 24 * 3600


def cache_folder(kind: str) -> Path:
    root = os.environ.get("GRAPHTRAIN_CACHE") or platformdirs.user_cache_dir("graphtrain")
    folder = Path(root).expanduser().absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Set GRAPHTRAIN_CACHE to a folder that you can write to."
        ) from error
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's temp folder may be held in memory."""
    parent = cache_folder("scratch")
    with writing(parent):
        for left in parent.iterdir():
            with suppress(OSError):
                if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(left)
        folder = tempfile.TemporaryDirectory(dir=parent)
    with folder as name:
        yield Path(name)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a closed folder into a message that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose a folder that you can write to."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path beside `path`, and move it into place once the block has written it."""
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with writing(path):
            yield staged
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            staged.replace(path)
    finally:
        with suppress(OSError):
            staged.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as staged:
        staged.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not JSON: {error}.") from error


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def source_digest(*folders: Path) -> str:
    """A hash of the Python code under `folders`."""
    return json_digest([file_digest(p) for folder in folders for p in sorted(folder.rglob("*.py"))])


def check_format(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} has no format version, so graphtrain did not write it.")
    if found > newest:
        raise InputError(
            f"{path} has format {found}, and this graphtrain reads formats up to {newest}. "
            "Upgrade graphtrain to open it."
        )
