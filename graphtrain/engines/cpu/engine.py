"""Cutting steps into shards, and running the interpreter on several threads."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np
import torch
from numba.core import event
from torch import Tensor, nn

from graphtrain.data.batching import GraphDataset
from graphtrain.data.graphs import BLOCK_SIZE, cut, offsets
from graphtrain.engines.base import Engine, Outputs, Step, Training
from graphtrain.engines.cpu import interpreter, norms
from graphtrain.engines.cpu.assembler import Assembly, assemble
from graphtrain.engines.cpu.groups import structure_bytes
from graphtrain.engines.cpu.layout import CONTEXT, INSTRUCTION, SHARDS, Aggregation
from graphtrain.engines.cpu.parameters import FlatParameters, aligned_zeros, padded
from graphtrain.engines.program import Program
from graphtrain.events import log, progress
from graphtrain.schema import EvalSpec
from graphtrain.tasks import Task

# Nodes that go through the network together, where no batch norm needs more.
_GROUP_NODES = 160
# Nodes in one step of scoring.
_SCORING_NODES = 8 * SHARDS * _GROUP_NODES


class _Announcer(event.Listener):
    """Numba raises this event only where its cache has nothing."""

    is_said = False

    def on_start(self, compilation: Any) -> None:
        if not self.is_said:
            log.info("Compiling the fast engine; this happens once, and takes 10 to 20 seconds")
            progress("Compiling", 0, None)
        self.is_said = True

    def on_end(self, compilation: Any) -> None:
        pass


@cache
def _load_kernels() -> int:
    """Compile or load the kernels; return the address of the system's way to yield a thread."""
    from numba import typeof

    with event.install_listener("numba:compile", _Announcer()):
        interpreter.work.compile(tuple(map(typeof, (np.zeros(1, CONTEXT), np.zeros(1, INSTRUCTION), 0))))
        interpreter.deal.compile((typeof(np.zeros(1, np.int64)),) * 4)
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class CpuEngine(Engine):
    name = "fast"

    def __init__(self, network: nn.Module, task: Task, program: Program) -> None:
        super().__init__(network, task, torch.device("cpu"))
        self.program, self.parameters = program, FlatParameters(program)
        self.threads = min(torch.get_num_threads(), SHARDS)
        self._scoring = {
            embeddings: assemble(program, self.parameters, False, [program.logits, *program.pooled * embeddings])
            for embeddings in (False, True)
        }
        self._pool = ThreadPoolExecutor(SHARDS)
        self._buffers: dict[str, np.ndarray] = {}

    def infer(self, data: GraphDataset, indices: np.ndarray, spec: EvalSpec, embeddings: bool = False) -> Outputs:
        """Graph by graph, so that eval.mode and eval.batch_size make no difference."""
        self.parameters.read()
        assembly, parts = self._scoring[embeddings], []
        for part in cut(indices, data.node_counts[indices] + data.edge_counts[indices], BLOCK_SIZE):
            steps = np.unique(offsets(data.node_counts[part])[:-1] // _SCORING_NODES, return_inverse=True)[1]
            order, shard_ptr = _shard(data, part, steps)
            outputs = np.empty((len(part), assembly.output_width), dtype=np.float32)
            self._run(assembly, data, part[order], shard_ptr, {"outputs": outputs})
            parts.append(outputs[np.argsort(order)])
        logits, pooled = np.split(np.concatenate(parts), [self.task.width], axis=1)
        return Outputs(logits, pooled if embeddings else None)

    def start_training(self, training: Training) -> None:
        super().start_training(training)
        _load_kernels()
        self._training = assemble(self.program, self.parameters, True, [])

    def start_epoch(self, steps: list[Step], seed: int) -> None:
        self._seed = seed

    def train(self, steps: list[Step]) -> Tensor:
        training, parameters = self.training, self.parameters
        assert training.data.targets is not None
        # Without batch norm, accumulating over batches is one larger batch.
        indices = np.concatenate([batch for step in steps for batch in step.batches])
        step_of = np.repeat(np.arange(len(steps)), [sum(map(len, step.batches)) for step in steps])
        order, shard_ptr = _shard(training.data, indices, step_of)
        indices = indices[order]
        weights = training.weights[indices]
        step_weights = np.bincount(step_of, weights.reshape(len(indices), -1).sum(axis=1))
        losses = np.zeros(len(steps) * SHARDS)

        steps_before, options = (parameters.read(training.optimizer), training.optimizer.param_groups[0])
        beta1, beta2 = options.get("betas") or (options["momentum"], 0.0)
        fields = {
            "training": 1,
            "coupled": self.program.couples_graphs,
            "seed": self._seed,
            "multilabel": self.task.multilabel,
            "targets": training.data.targets[indices].astype(np.int64),
            "target_weights": weights.astype(np.float32),
            "step_weights": np.where(step_weights > 0, step_weights, 1.0),
            "rates": np.array([step.lr for step in steps], dtype=np.float64),
            "losses": losses,
            "gradients": self._buffer("gradients", SHARDS * parameters.size),
            "first_moments": parameters.first_moments,
            "second_moments": parameters.second_moments,
            "square_sums": np.zeros(SHARDS),
            "steps_before": steps_before,
            "is_sgd": training.spec.optimizer == "sgd",
            "decoupled": training.spec.optimizer == "adamw",
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": options.get("eps", 0.0),
            "weight_decay": options["weight_decay"],
            "clip": training.spec.grad_clip or 0.0,
        }
        self._run(self._training, training.data, indices, shard_ptr, fields)
        batches_normed = int((np.bincount(step_of, training.data.node_counts[indices]) > 1).sum())
        parameters.write(training.optimizer, steps_before + len(steps), batches_normed)
        return torch.tensor(losses.sum(), dtype=torch.float64)

    def _buffer(self, name: str, size: int, dtype: type = np.float32) -> np.ndarray:
        """Kept between calls, since fresh memory costs a page fault for every 4 kB."""
        if len(self._buffers.get(name, ())) < max(size, 1):
            self._buffers[name] = aligned_zeros(size + size // 4 + 1, dtype)
        return self._buffers[name]

    def _run(
        self, assembly: Assembly, data: GraphDataset, indices: np.ndarray, shard_ptr: np.ndarray, fields: dict[str, Any]
    ) -> None:
        encoded = data.encoded
        nodes, edges = (
            int(np.diff(offsets(counts[indices])[shard_ptr]).max()) for counts in (data.node_counts, data.edge_counts)
        )
        graphs, is_coupled = int(np.diff(shard_ptr).max()), fields.get("coupled")
        if not is_coupled:
            nodes = min(nodes, max(_GROUP_NODES, int(data.node_counts[indices].max())))
        workspace = padded(
            structure_bytes(nodes, edges, graphs) + 4 * (nodes * assembly.node_width + graphs * assembly.graph_width)
        )
        statistics = norms.STATISTICS * self.parameters.norm_offsets[-1]
        fields = fields | {
            "node_ptr": np.ascontiguousarray(encoded.node_ptr, np.int64),
            "edge_ptr": np.ascontiguousarray(encoded.edge_ptr, np.int64),
            "edges": np.ascontiguousarray(encoded.edges, np.int32),
            "graphs": np.ascontiguousarray(indices, np.int64),
            "shard_ptr": shard_ptr,
            "steps": len(shard_ptr) // SHARDS,
            "aggregation": Aggregation[self.program.aggregation.upper()],
            "parameters": self.parameters.values,
            "size": self.parameters.size,
            "running": self.parameters.running,
            "statistics": self._buffer("statistics", SHARDS * statistics),
            "statistics_size": statistics,
            "phase_ptr": assembly.phase_ptr,
            "phases": len(assembly.phase_ptr) - 1,
            "transposes": assembly.transposes,
            "transpose_count": len(assembly.transposes),
            "transposed": self._buffer("transposed", self.threads * assembly.transposed_size),
            "transposed_size": assembly.transposed_size,
            "workspaces": self._buffer("workspaces", (SHARDS if is_coupled else self.threads) * workspace, np.uint8),
            "workspace_size": workspace,
            "node_width": assembly.node_width,
            "output_width": assembly.output_width,
            "most_nodes": nodes,
            "most_edges": edges,
            "most_graphs": graphs,
            "group_nodes": nodes if is_coupled else _GROUP_NODES,
            "zeros": self._buffer("zeros", padded(int(assembly.instructions["width"].max()))),
            "counters": aligned_zeros((SHARDS + 1) * interpreter.LINE, np.int64),
            "threads": self.threads,
            "yield_thread": _load_kernels(),
        }
        for name, rows in (("x", encoded.x), ("edge", encoded.edge_attr)):
            if rows is not None:
                fields[f"{name}_slots"] = np.ascontiguousarray(rows.slots, np.int32)
                fields[f"{name}_values"] = np.ascontiguousarray(rows.values, np.float32)
                fields[f"{name}_columns"] = rows.slots.shape[1]
        for name, array in (("edge_weight", encoded.edge_weight), ("graph_attr", encoded.graph_attr)):
            if array is not None:
                fields[name] = np.ascontiguousarray(array, np.float32)
        context = np.zeros(1, CONTEXT)
        for name, value in fields.items():
            context[name] = value.ctypes.data if isinstance(value, np.ndarray) else value

        def work(thread: int, keep_alive: object = fields) -> None:
            interpreter.work(context, assembly.instructions, thread)

        helpers = [self._pool.submit(work, thread) for thread in range(1, self.threads)]
        work(0)
        wait(helpers)


def _shard(data: GraphDataset, indices: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of `indices` in which each step's graphs lie in SHARDS runs of like cost, and the runs."""
    _load_kernels()
    costs = 8 * data.node_counts[indices] + data.edge_counts[indices]
    dearest_first = np.argsort(steps * (costs.max() + 1) - costs, kind="stable")
    tasks, loads = (np.empty(len(indices), dtype=np.int64), np.zeros((steps[-1] + 1) * SHARDS, dtype=np.int64))
    interpreter.deal(costs[dearest_first], steps.astype(np.int64), tasks, loads)
    return dearest_first[np.argsort(tasks, kind="stable")], offsets(np.bincount(tasks, minlength=len(loads)))
