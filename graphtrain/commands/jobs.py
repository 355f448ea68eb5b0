"""Running many jobs: one after another, side by side, or through a Hydra launcher."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path

import joblib
import psutil

from graphtrain.config import launch
from graphtrain.engines.devices import available_cores
from graphtrain.events import listening, log, part_of, progress
from graphtrain.schema import Config
from graphtrain.training.distributed import launched_team


def with_threads(config: Config, side_by_side: int) -> Config:
    # torchrun and srun give each process its share already.
    processes = side_by_side * (1 if launched_team(config.num_devices) else config.num_devices)
    return config if config.threads else config.but(threads=max(1, available_cores() // processes))


def run_jobs(
    task: Callable[[int], None], count: int, label: str, jobs: int, launcher: Sequence[str], folder: Path
) -> None:
    """`task` takes a job's index and records its own outcome on disk."""
    if launcher:
        progress(f"{label}s", 0, None, "waiting for the launcher")
        try:
            launch(partial(_elsewhere, task, sys.path, Path.cwd(), None), count, launcher, folder)
        except Exception as error:
            # What did finish is still gathered.
            log.warning("The launcher failed: %s", str(error).strip()[:600])
    elif jobs > 1 and count > 1:
        work = joblib.delayed(partial(_elsewhere, task, sys.path, Path.cwd(), os.getpid()))
        parallel = partial(joblib.Parallel, min(jobs, count), return_as="generator_unordered")
        progress(f"{label}s", 0, count)
        try:
            for done, _ in enumerate(parallel()(map(work, range(count))), 1):
                progress(f"{label}s", done, count, f"{done} of {count} done")
        except BrokenProcessPool:
            log.warning("A worker was killed, perhaps for lack of memory. The rest run one at a time")
            for index in range(count):
                with suppress(BrokenProcessPool):
                    list(parallel()([work(index)]))
    else:
        for index in range(count):
            with part_of(label, index, count):
                task(index)


def _elsewhere(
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
