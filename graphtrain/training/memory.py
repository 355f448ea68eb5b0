"""A job's own peak memory, and the largest batch that fits."""

import copy
import ctypes
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from graphtrain.data.batching import GraphDataset
from graphtrain.engines.base import is_out_of_memory
from graphtrain.errors import RunError

CPU_BATCH_NODES = 50_000
CPU_BATCH_EDGES = 250_000
CPU_BATCH_SIDES = 64
LEAST_STEPS = 20


class PeakMemory:
    """The peak since this object was made. Jobs of a sweep share a process and its lifetime peak."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._sampled, self._is_exact = device, 0, False
        with suppress(OSError, AttributeError, TypeError):
            # Hand back what earlier jobs freed.
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            # Linux: restart the high-water mark.
            Path("/proc/self/clear_refs").write_text("5")
            self._is_exact = True
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> dict[str, float | None]:
        mark = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if self._is_exact else None
        self._sampled = max(self._sampled, int(mark[1]) * 1024 if mark else psutil.Process().memory_info().rss)
        gpu = round(torch.cuda.max_memory_allocated(self.device) / 2**20, 1) if self.device.type == "cuda" else None
        return {"peak_memory_mb": round(self._sampled / 2**20, 1), "peak_gpu_memory_mb": gpu}


def largest_batch_size(network: nn.Module, data: GraphDataset, train: np.ndarray, device: torch.device) -> int:
    """The largest power of two that fits with the largest graphs and leaves LEAST_STEPS an epoch."""
    largest = train[np.argsort(-(data.node_counts[train] + data.edge_counts[train]), kind="stable")]

    def fits(size: int) -> bool:
        if device.type == "cpu":
            if data.sides.inputs and size > CPU_BATCH_SIDES:
                return False
            chosen = largest[:size]
            return (
                data.node_counts[chosen].sum() <= CPU_BATCH_NODES and data.edge_counts[chosen].sum() <= CPU_BATCH_EDGES
            )
        # A quarter more, as room for the optimiser's state and for fragmentation.
        return survives(network, data, largest[: size + size // 4], device)

    if device.type != "cpu" and not fits(1):
        raise RunError("The largest graph alone does not fit the GPU. Use a smaller model, or device=cpu.")
    size = 1
    while 2 * size * LEAST_STEPS <= len(train) and fits(2 * size):
        size *= 2
    return size


def survives(network: nn.Module, data: GraphDataset, indices: np.ndarray, device: torch.device) -> bool:
    try:
        # A copy, so that batch norm's statistics do not see the probe.
        copy.deepcopy(network).to(device).train()(data.batch(indices).to(device)).sum().backward()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
