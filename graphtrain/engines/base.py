"""What every engine does: score graphs, and take optimiser steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphtrain.data.batching import GraphDataset
from graphtrain.schema import EvalSpec, TrainSpec
from graphtrain.tasks import Task


class Step(NamedTuple):
    """One optimiser step. Its loss is the weighted mean over all its batches."""

    batches: list[np.ndarray]
    lr: float


class Outputs(NamedTuple):
    logits: np.ndarray
    embeddings: np.ndarray | None


@dataclass(frozen=True)
class Training:
    data: GraphDataset
    weights: np.ndarray  # of each target
    optimizer: torch.optim.Optimizer
    spec: TrainSpec
    backward: Callable[[Tensor], None] = Tensor.backward
    scaler: torch.amp.GradScaler | None = None
    rank: int = 0
    ranks: int = 1


class Engine(ABC):
    """Between calls, the network and the optimiser hold the whole state."""

    name: str
    training: Training

    def __init__(self, network: nn.Module, task: Task, device: torch.device) -> None:
        self.network, self.task, self.device = network.to(device), task, device

    @abstractmethod
    def infer(self, data: GraphDataset, indices: np.ndarray, spec: EvalSpec, embeddings: bool = False) -> Outputs: ...

    def start_training(self, training: Training) -> None:
        self.training = training

    def start_epoch(self, steps: list[Step], seed: int) -> None:
        """`seed` settles the epoch's dropout."""
        torch.manual_seed(seed)

    @abstractmethod
    def train(self, steps: list[Step]) -> Tensor:
        """Take the epoch's next steps; return the weighted sum of their losses, on the device."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
