"""Whole processes, from start-up to exit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    resident_mb: float
    # Without mapped files, whose pages the system can drop at any time.
    anonymous_mb: float
    output: str


def measure(*arguments: object, cache: Path | None = None) -> Cost:
    """Run Python with `arguments`, sampling its memory every 20 ms."""
    environment = os.environ | ({"GRAPHTRAIN_CACHE": str(cache)} if cache else {})
    resident = anonymous = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = psutil.Popen(
            [sys.executable, *map(str, arguments)], stdout=out, stderr=errors, stdin=subprocess.DEVNULL, env=environment
        )
        while child.poll() is None:
            with suppress(psutil.Error):
                used = child.memory_info()
                resident, anonymous = (max(resident, used.rss), max(anonymous, used.rss - getattr(used, "shared", 0)))
            time.sleep(0.02)
        elapsed = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{arguments} failed:\n{errors.read()}")
        return Cost(elapsed, resident / 2**20, anonymous / 2**20, out.read())


def data_root() -> Path:
    return Path(os.environ.get("GRAPHTRAIN_DATA") or sys.exit("Set GRAPHTRAIN_DATA to the folder with the data sets."))


def _plain(epochs: int) -> Cost:
    return measure(Path(__file__).with_name("plain.py"), data_root() / "NCI1", data_root() / "splits/NCI1.json", epochs)


def _ours(epochs: int) -> tuple[Cost, float]:
    """With an empty data cache, so that reading the files counts."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            "dataset=nci1",
            "split=file",
            f"split.path={data_root() / 'splits/NCI1.json'}",
            "device=cpu",
            "patience=null",
        ]
        cost = measure(
            "-m", "graphtrain", "train", *settings, f"epochs={epochs}", f"out={folder}/run", cache=Path(folder, "cache")
        )
        return cost, json.loads(Path(folder, "run/metrics.json").read_text())["test"]["accuracy"]


def study(only: str) -> None:
    """ten folds of 100 epochs on NCI1, as whole processes (over ten minutes)"""
    _ours(1)  # Compiles the kernels.
    before, theirs, after = _ours(100), _plain(100), _ours(100)
    ours = median([before[0].seconds, after[0].seconds])
    print(
        f"plain: {theirs.seconds:.0f} s, accuracy {json.loads(theirs.output)['accuracy']:.4f}, "
        f"{theirs.resident_mb:.0f} MB"
    )
    print(
        f"graphtrain: {before[0].seconds:.1f} s and {after[0].seconds:.1f} s, accuracy {after[1]:.4f}, "
        f"{after[0].resident_mb:.0f} MB"
    )
    print(f"{theirs.seconds / ours:.1f} times")


def memory(only: str) -> None:
    """peak memory of ten short folds on NCI1, with the kernels cached"""
    _ours(1)
    theirs, ours = _plain(2).resident_mb, _ours(2)[0].resident_mb
    print(f"plain {theirs:.0f} MB, graphtrain {ours:.0f} MB: {ours - theirs:.0f} MB more")
