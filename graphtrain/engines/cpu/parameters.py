"""The network's parameters and the optimiser's state, as the flat padded arrays that kernels read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphtrain.engines.cpu.layout import SHARDS
from graphtrain.engines.cpu.simd import SPAN, TILE
from graphtrain.engines.program import Program


def padded(width: int, unit: int = SPAN) -> int:
    return -(-width // unit) * unit


def aligned_zeros(size: int, dtype: type = np.float32) -> np.ndarray:
    """On a cache line, since a vector that straddles two costs double."""
    raw = np.zeros(size * np.dtype(dtype).itemsize + 64, dtype=np.uint8)
    return raw[-raw.ctypes.data % 64 :][: len(raw) - 64].view(dtype)


class _Slot(NamedTuple):
    tensor: Tensor
    offset: int


class FlatParameters:
    """A weight [outputs, inputs] lies as [inputs, padded outputs]; a vector as one padded row."""

    def __init__(self, program: Program) -> None:
        self._slots: dict[int, _Slot] = {}
        size = 0
        for tensor in (tensor for op in program.ops for tensor in (op.weight, op.bias) if tensor is not None):
            if id(tensor) not in self._slots:
                self._slots[id(tensor)] = _Slot(tensor, size)
                size += tensor.numel() // len(tensor) * padded(len(tensor))
        self.size = padded(size, SHARDS * TILE)
        self.values, self.first_moments, self.second_moments = (aligned_zeros(self.size) for _ in range(3))
        self.norms = [op.detail for op in program.ops if op.kind == "batch_norm"]
        self.norm_offsets = np.cumsum([0] + [padded(norm.num_features) for norm in self.norms]).tolist()
        self.running = aligned_zeros(2 * self.norm_offsets[-1])
        flats = (self.values, self.first_moments, self.second_moments)
        self._views = [(slot.tensor, [self._view(flat, slot) for flat in flats]) for slot in self._slots.values()]

    def offset(self, tensor: Tensor, first_column: int = 0) -> int:
        return self._slots[id(tensor)].offset + first_column * padded(len(tensor))

    def _view(self, flat: np.ndarray, slot: _Slot) -> np.ndarray:
        """The part of `flat` for a slot, in the shape of its tensor."""
        outputs, inputs = len(slot.tensor), slot.tensor.numel() // len(slot.tensor)
        view = flat[slot.offset :][: inputs * padded(outputs)].reshape(inputs, -1)[:, :outputs].T
        return view if slot.tensor.ndim == 2 else view[:, 0]

    def _pairs(self, optimizer: torch.optim.Optimizer | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each of our views with the tensor that it mirrors."""
        names = ("momentum_buffer",) if isinstance(optimizer, torch.optim.SGD) else ("exp_avg", "exp_avg_sq")
        for tensor, (values, *moments) in self._views:
            yield values, tensor.detach().numpy()
            if optimizer is None:
                continue
            state = optimizer.state[tensor]
            for name, moment in zip(names, moments, strict=False):
                if state.get(name) is None:
                    state[name] = torch.zeros_like(tensor)
                yield moment, state[name].numpy()
        for norm, offset in zip(self.norms, self.norm_offsets, strict=False):
            rows = self.running[2 * offset :][: 2 * padded(norm.num_features)].reshape(2, -1)[:, : norm.num_features]
            yield rows[0], norm.running_mean.numpy()
            yield rows[1], norm.running_var.numpy()

    def read(self, optimizer: torch.optim.Optimizer | None = None) -> int:
        """Copy from torch, and return the number of steps that the optimiser has taken."""
        for ours, theirs in self._pairs(optimizer):
            ours[...] = theirs
        return int(next(iter(optimizer.state.values())).get("step", 0)) if optimizer else 0

    def write(self, optimizer: torch.optim.Optimizer, steps_taken: int, batches_normed: int) -> None:
        for ours, theirs in self._pairs(optimizer):
            theirs[...] = ours
        if not isinstance(optimizer, torch.optim.SGD):
            for state in optimizer.state.values():
                state["step"] = torch.tensor(float(steps_taken))
        for norm in self.norms:
            norm.num_batches_tracked += batches_normed
