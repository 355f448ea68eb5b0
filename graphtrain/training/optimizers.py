"""Optimisers, and learning rates as a function of the history, which leaves no state to restore."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from graphtrain.models.pretrained import pretrained_parts
from graphtrain.schema import TrainSpec

PLATEAU_EPOCHS = 10
PLATEAU_FACTOR = 0.5


def build_optimizer(network: nn.Module, spec: TrainSpec) -> torch.optim.Optimizer:
    """Pretrained parameters that are fine-tuned form a second group, which has a rate of its own."""
    pretrained = dict.fromkeys(p for part in pretrained_parts(network).values() for p in part.parameters())
    groups = [p for p in network.parameters() if p not in pretrained], [p for p in pretrained if p.requires_grad]
    parameters = [{"params": group} for group in groups if group]
    if spec.optimizer == "sgd":
        # If loss scaling skips its first step, fused SGD goes on with uninitialised momentum.
        fused = spec.precision != "16-mixed"
        return torch.optim.SGD(parameters, spec.lr, spec.momentum, weight_decay=spec.weight_decay, fused=fused)
    kind = torch.optim.AdamW if spec.optimizer == "adamw" else torch.optim.Adam
    return kind(parameters, spec.lr, weight_decay=spec.weight_decay, fused=True)


def learning_rates(spec: TrainSpec, steps: int, badness: Sequence[float]) -> np.ndarray:
    """The rate of each step of the next epoch. `badness` has the monitored value of each so far."""
    time = len(badness) + np.arange(steps) / steps
    factor = np.ones(steps)
    if spec.schedule == "cosine":
        share = np.maximum(time - spec.warmup_epochs, 0) / max(spec.epochs - spec.warmup_epochs, 1)
        factor = (1 + np.cos(np.pi * share)) / 2
    elif spec.schedule == "plateau":
        best, waited = np.inf, 0
        for value in badness:
            best, waited = (value, 0) if value < best else (best, waited + 1)
            if waited > PLATEAU_EPOCHS:
                factor, waited = factor * PLATEAU_FACTOR, 0
    if spec.warmup_epochs:
        factor *= np.minimum((time + 1 / steps) / spec.warmup_epochs, 1)
    return spec.lr * factor
