"""Files that are computed from a store and kept beside it. Like the store, they are rebuilt if damaged."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from graphtrain.events import log
from graphtrain.files import atomic, file_digest, write_text, writing


def derived_file(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, written by `write` unless it is there and matches its checksum."""
    checksum = path.with_suffix(".sha256")
    with writing(path), FileLock(path.with_suffix(".lock")):
        if path.is_file() and checksum.is_file():
            if checksum.read_bytes() == file_digest(path).encode():
                return path
            log.warning("%s is damaged. Computing it again.", path)
        with atomic(path) as staged:
            write(staged)
        write_text(checksum, file_digest(path))
    return path


def derived_array(path: Path, shape: tuple[int, ...], dtype: Any, fill: Callable[[np.ndarray], None]) -> np.ndarray:
    """Memory-mapped. `fill` is handed zeros."""
    derived_file(path, lambda staged: fill(np.lib.format.open_memmap(staged, "w+", dtype, shape)))
    return np.asarray(np.load(path, mmap_mode="r"))
