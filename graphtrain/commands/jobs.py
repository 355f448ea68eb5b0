"""Running many jobs: one after another, side by side, or through a Hydra launcher."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path

import joblib

from graphtrain.commands.worker import run_elsewhere
from graphtrain.config import launch
from graphtrain.engines.devices import available_cores
from graphtrain.events import log, part_of, progress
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
            launch(partial(run_elsewhere, task, sys.path, Path.cwd(), None), count, launcher, folder)
        except Exception as error:
            # What did finish is still gathered.
            log.warning("The launcher failed: %s", str(error).strip()[:600])
    elif jobs > 1 and count > 1:
        work = joblib.delayed(partial(run_elsewhere, task, sys.path, Path.cwd(), os.getpid()))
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
