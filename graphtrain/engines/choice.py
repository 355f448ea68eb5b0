"""The choice between the fast engines and the reference."""

import numpy as np
import torch
from torch import nn

from graphtrain.engines.base import Engine
from graphtrain.engines.devices import describe_device
from graphtrain.engines.gpu import GpuEngine
from graphtrain.engines.program import Program, Unsupported, trace
from graphtrain.engines.reference import ReferenceEngine
from graphtrain.errors import InputError
from graphtrain.events import log
from graphtrain.schema import TrainSpec
from graphtrain.tasks import Task

# Multiply-adds in a step's forward pass, below which the CPU engine needs about a millisecond:
# less than a GPU takes to launch the step's kernels one by one.
_SMALL_STEP = 2e7


def choose_engine(
    wanted: str, network: nn.Module, task: Task, device: torch.device, training: TrainSpec | None = None, ranks: int = 1
) -> Engine:
    """Without `training`, an engine for scoring alone."""
    where = describe_device(device)
    try:
        if wanted == "reference":
            raise Unsupported("engine=reference")
        program = _fast_program(network, training, ranks)
        if device.type != "cpu" and training and training.grad_accumulation > 1:
            raise Unsupported("on a GPU, the fast engine would take accumulated batches at once, and save no memory")
        if device.type != "cpu" and training is None:
            raise Unsupported("on a GPU, the fast engine only trains")
    except Unsupported as reason:
        if wanted == "fast" and (training is not None or device.type == "cpu"):
            raise InputError(f"engine=fast cannot run this config: {reason}. Use engine=auto.") from None
        log.info("Engine: reference (%s), on %s", reason, where)
        return ReferenceEngine(network, task, device)
    if device.type != "cpu":
        how = "CUDA graphs" if wanted == "fast" else "batches built on the device; engine=fast adds CUDA graphs"
        log.info("Engine: fast (%s), on %s", how, where)
        return GpuEngine(network, task, device, program, capture=wanted == "fast")

    # Numba is slow to import, and the other engines do without it.
    from graphtrain.engines.cpu.engine import CpuEngine

    log.info("Engine: fast (its kernels cover this model), on %s", where)
    return CpuEngine(network, task, program)


def _fast_program(network: nn.Module, training: TrainSpec | None, ranks: int) -> Program:
    program = trace(network)
    if ranks > 1:
        raise Unsupported("the fast engine runs in one process")
    if training and training.precision != "32":
        raise Unsupported("the fast engine has no mixed precision")
    if training and training.grad_accumulation > 1 and program.couples_graphs:
        raise Unsupported("the fast engine does not accumulate gradients through batch norm")
    return program


def hint_at_cpu(engine: Engine, node_counts: np.ndarray, batch_size: int) -> None:
    if isinstance(engine, GpuEngine) and not engine.capture:
        products = sum(
            op.out.width * op.source.width
            for op in engine.program.ops
            if op.kind == "dense" and op.source and not op.out.of_graphs
        )
        if products * node_counts.mean() * batch_size < _SMALL_STEP:
            log.info("Hint: these batches are small for a GPU, so device=cpu may be faster")
