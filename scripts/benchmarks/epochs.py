"""Training passes. After each of graphtrain's epochs, under Lightning, the plain loop takes one."""

import copy
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from benchmarks import plain
from graphtrain.commands.loading import open_data, split_data
from graphtrain.commands.run import Run, prepare
from graphtrain.config import Composer
from graphtrain.data.batching import PackedLoader, epoch_order, in_batches
from graphtrain.engines.program import Unsupported, trace
from graphtrain.events import log
from graphtrain.runs.checkpoint import Checkpoint

# The settings of each row, and how many epochs are timed after one to warm up.
ROWS = {
    "dataset=nci1": 15,
    "dataset=proteins": 25,
    "dataset=nci1 engine=reference": 9,
    "dataset=nci1 model=gin": 5,
    "dataset=bbbp model=gine": 7,
    "dataset=nci1 model=sage": 5,
    "dataset=nci1 model=graphconv": 5,
    "dataset=reddit_binary": 3,
    "dataset=nci1 model.hidden=256": 5,
    "dataset=nci1 model=gat": 7,
}


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def prepared(settings: str, epochs: int, device: str = "cpu") -> tuple[Run, list[Data]]:
    """A run, and its training graphs as the list that a plain loop would hold."""
    log.setLevel(logging.ERROR)
    config = Composer().compose([*settings.split(), f"epochs={epochs + 1}", "patience=null", f"device={device}"])
    data = open_data(config)
    run = prepare(config, data, split_data(data, config)[0])
    return run, [run.graphs[i].clone() for i in run.split.train]


def race(run: Run, graphs: list[Data], wrap: Callable[[Any], Any] = lambda model: model) -> tuple[float, float]:
    """The median seconds of a plain epoch and of one of ours."""
    if by_hand := {"gcn": plain.GCN, "gat": plain.GAT}.get(run.config.model.layer):
        model: torch.nn.Module = by_hand(graphs[0].num_features, run.config.model.hidden, run.data.task.width)
    else:
        model = copy.deepcopy(run.engine.network)
    device = str(run.engine.device)
    model = wrap(model.to(device))
    loader, optimizer = (DataLoader(graphs, 32, shuffle=True), torch.optim.Adam(model.parameters(), run.config.lr))
    theirs: list[float] = []

    def plain_epoch(module: object) -> None:
        theirs.append(seconds(lambda: plain.train_epoch(model, loader, optimizer, device)))
        # Torch's threads spin on for some milliseconds, which is not our epoch's cost.
        time.sleep(0.02)

    state = run.fit(Checkpoint(), plain_epoch)
    return median(theirs[1:]), median(row["train_seconds"] for row in state.history[1:])


def peak_flops() -> float:
    """What torch reaches on large matrix products on all threads."""
    square = torch.rand(2048, 2048)
    return 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(5))


def dense_flops(run: Run) -> float:
    """In an epoch's products of node rows: one forward and two backward."""
    try:
        ops = trace(run.engine.network).ops
    except Unsupported:
        return float("nan")
    per_node = sum(
        op.source.width * op.out.width for op in ops if op.kind == "dense" and op.source and not op.out.of_graphs
    )
    return 6 * per_node * float(run.graphs.node_counts[run.split.train].sum())


def batch_assembly() -> None:
    run, graphs = prepared("dataset=nci1", 1)
    loaders = (
        DataLoader(graphs, 32, shuffle=True),
        PackedLoader(run.graphs, in_batches(epoch_order(run.split.train, 0, 0), 32)),
    )
    times = [[seconds(partial(deque, loader, 0)) / len(loader) for loader in loaders] for _ in range(15)]
    theirs, ours = map(median, zip(*times, strict=True))
    print(
        f"batch assembly on NCI1: PyG {theirs * 1e6:.0f} us, graphtrain {ours * 1e6:.0f} us, {theirs / ours:.1f} times"
    )


def main(only: str) -> None:
    """batch assembly, and the training pass of each model"""
    if only in "assembly":
        batch_assembly()
    peak = peak_flops()
    print(f"floor: the dense products alone at {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':<34}{'engine':>10}{'plain ms':>10}{'ours ms':>10}{'ratio':>8}{'floor ms':>10}")
    for settings, count in ROWS.items():
        if only in settings + ";":
            run, graphs = prepared(settings, count)
            theirs, ours = race(run, graphs)
            floor = dense_flops(run) / peak
            print(
                f"{settings:<34}{run.engine.name:>10}"
                f"{theirs * 1e3:>10.1f}{ours * 1e3:>10.1f}{theirs / ours:>8.2f}{floor * 1e3:>10.1f}",
                flush=True,
            )


def compiled(only: str) -> None:
    """the plain loop under torch.compile, which needs a C++ compiler"""
    eager, _ = race(*prepared("dataset=nci1", 3))
    theirs, ours = race(*prepared("dataset=nci1", 5), wrap=lambda model: torch.compile(model, dynamic=True))
    print(f"NCI1: plain {eager * 1e3:.0f} ms, torch.compile {theirs * 1e3:.0f} ms, graphtrain {ours * 1e3:.1f} ms")
