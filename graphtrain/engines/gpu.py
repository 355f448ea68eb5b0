"""The fast GPU engine: padded steps that never wait for the device, and CUDA graphs of them."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from graphtrain.engines import padded
from graphtrain.engines.base import Engine, Step, Training
from graphtrain.engines.padded import NO_GRAPH, DeviceGraphs, Shape, bucket, to_device
from graphtrain.engines.program import Program
from graphtrain.engines.reference import ReferenceEngine
from graphtrain.tasks import Task

# The graphs stay on the device if they take at most this share of its free memory, and the host's.
_RESIDENT_SHARE = 0.25
# Real steps of each shape before it is captured, so that libraries have set themselves up.
_WARM_UP_STEPS = 2


class Inputs(NamedTuple):
    """All that differs between two steps of one shape."""

    graphs: Tensor
    targets: Tensor
    weights: Tensor
    lr: Tensor


class GpuEngine(ReferenceEngine):
    """Scoring happens once an epoch, and stays with the reference."""

    name = "fast"

    def __init__(self, network: nn.Module, task: Task, device: torch.device, program: Program, capture: bool) -> None:
        super().__init__(network, task, device)
        self.program, self.capture = program, capture
        self.captured: dict[Shape, tuple[Callable[[], None], Inputs]] = {}
        self._warm_ups = Counter[Shape]()

    def start_training(self, training: Training) -> None:
        Engine.start_training(self, training)
        free = psutil.virtual_memory().available
        if self.device.type == "cuda":
            free = min(free, torch.cuda.mem_get_info(self.device)[0])
            training.optimizer.param_groups[0]["capturable"] = self.capture
        self._resident: DeviceGraphs | None = None
        if training.data.encoded_bytes <= _RESIDENT_SHARE * free:
            self._resident = DeviceGraphs(training.data.encoded, self.device)
        self._loss = torch.zeros((), dtype=torch.float64, device=self.device)

    def start_epoch(self, steps: list[Step], seed: int) -> None:
        Engine.start_epoch(self, steps, seed)

    def train(self, steps: list[Step]) -> Tensor:
        data = self.training.data
        assert data.targets is not None
        batches = [np.concatenate(step.batches) for step in steps]
        indices = located = np.concatenate(batches)
        graphs = self._resident
        if graphs is None:
            graphs, located = DeviceGraphs(data.encoded.take(indices), self.device), np.arange(len(indices))

        sizes = np.array([len(batch) for batch in batches])
        places = np.arange(-(-sizes.max() // 8) * 8) < sizes[:, None]

        def table(values: np.ndarray, padding: int) -> Tensor:
            rows = np.full((*places.shape, *values.shape[1:]), padding, dtype=values.dtype)
            rows[places] = values
            return to_device(rows, self.device)

        rates = to_device(np.array([step.lr for step in steps], dtype=np.float32), self.device)
        plan = Inputs(
            table(located, NO_GRAPH), table(data.targets[indices], 0), table(self.training.weights[indices], 0), rates
        )
        self._loss.zero_()
        for i, batch in enumerate(batches):
            shape = Shape(
                places.shape[1], bucket(int(data.node_counts[batch].sum())), bucket(int(data.edge_counts[batch].sum()))
            )
            inputs = Inputs(*(column[i] for column in plan))
            # A capture holds addresses, so the graphs must stay where they are.
            if self.capture and graphs is self._resident:
                self._replay(graphs, shape, inputs)
            else:
                self._step(graphs, shape, inputs)
        return self._loss.clone()

    def _step(self, graphs: DeviceGraphs, shape: Shape, inputs: Inputs) -> None:
        logits = padded.forward(self.program, graphs.batch(inputs.graphs, shape))
        total = (self.task.losses(logits, inputs.targets) * inputs.weights).sum()
        (total / inputs.weights.sum().clamp(min=1e-12)).backward()
        self._loss += total.detach()
        self._update(inputs.lr)

    def _replay(self, graphs: DeviceGraphs, shape: Shape, inputs: Inputs) -> None:
        if self._warm_ups[shape] < _WARM_UP_STEPS:
            self._warm_ups[shape] += 1
            self._warm_up(lambda: self._step(graphs, shape, inputs))
            return
        if shape not in self.captured:
            fixed = Inputs(*(tensor.clone() for tensor in inputs))
            self.captured[shape] = self._record(lambda: self._step(graphs, shape, fixed)), fixed
        replay, fixed = self.captured[shape]
        for target, source in zip(fixed, inputs, strict=True):
            target.copy_(source)
        replay()

    def _warm_up(self, step: Callable[[], None]) -> None:
        """On a side stream, as torch asks before a capture."""
        main, side = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            step()
        main.wait_stream(side)

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Recording does not run the step. Steps run one at a time and keep nothing, so they share memory."""
        graph = torch.cuda.CUDAGraph()
        if not self.captured:
            self._memory: Any = torch.cuda.graph_pool_handle()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, pool=self._memory):
            step()
        return graph.replay
