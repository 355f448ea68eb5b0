"""What surrounds a job in a process other than the command's."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from graphtrain.events import listening


def run_elsewhere(
    task: Callable[[int], None], import_path: list[str], folder: Path, parent: int | None, index: int
) -> None:
    """In another process, which may have served other commands before."""
    sys.path += [entry for entry in import_path if entry not in sys.path]
    os.chdir(folder)
    over = threading.Event()
    if parent is not None and parent != os.getpid():
        threading.Thread(target=_end_with, args=(parent, over), daemon=True).start()
    try:
        with listening(logging.NullHandler()):
            task(index)
    finally:
        over.set()


def _end_with(parent: int, over: threading.Event) -> None:
    """A worker that outlived a killed parent would keep its run locked against `resume`."""
    while not over.is_set():
        if psutil.Process().ppid() != parent:
            os._exit(1)
        time.sleep(0.2)
