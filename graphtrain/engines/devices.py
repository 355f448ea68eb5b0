"""Where a run computes, and with how many threads."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch

from graphtrain.errors import InputError, counted, suggest


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise InputError(
            f"device={name} is not valid. {suggest(name.replace('gpu', 'cuda'), ['auto', 'cpu', 'cuda', 'cuda:1'])}"
        )
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.version.cuda else f"torch {torch.__version__} is a build without CUDA"
        raise InputError(f"device={name} needs a GPU, but {cause}. Use device=cpu, or run `graphtrain doctor`.")
    index = torch.device(name).index or 0
    if index >= torch.cuda.device_count():
        raise InputError(
            f"device={name} does not exist: torch finds {counted(torch.cuda.device_count(), 'GPU')}, counted from 0."
        )
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"the GPU ({torch.cuda.get_device_name(device)})"
    return f"the CPU ({counted(torch.get_num_threads(), 'thread')})"


def available_cores() -> int:
    """Within the affinity mask and a container's CPU quota, and the share that a launcher sets."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(joblib.cpu_count(), max(int(share), 1)) if share.isdecimal() else joblib.cpu_count()


@contextmanager
def computing(threads: int | None) -> Iterator[None]:
    """Set the thread count, and give the caller's count and random state back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or available_cores())
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            # On a GPU, PyG recommends a compiled extension that we do without.
            warnings.filterwarnings("ignore", ".*can be accelerated via the 'torch-scatter' package")
            yield
    finally:
        torch.set_num_threads(before)
