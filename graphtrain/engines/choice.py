"""The choice between the fast engines and the reference."""

import torch
from torch import nn

from graphtrain.engines.base import Engine
from graphtrain.engines.devices import describe_device
from graphtrain.engines.reference import ReferenceEngine
from graphtrain.events import log
from graphtrain.schema import TrainSpec
from graphtrain.tasks import Task


def choose_engine(wanted: str, network: nn.Module, task: Task, device: torch.device, training: TrainSpec | None = None, ranks: int = 1) -> Engine:
    log.info("Engine: reference, on %s", describe_device(device))
    return ReferenceEngine(network, task, device)
