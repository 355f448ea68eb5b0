"""One network on one split. Every way to train comes through here."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
import torch

from graphtrain.commands.loading import fit_features
from graphtrain.commands.scoring import score
from graphtrain.data.batching import GraphDataset
from graphtrain.data.dataset import Dataset
from graphtrain.data.splits import PARTS, Split
from graphtrain.engines.base import Engine
from graphtrain.engines.choice import choose_engine, hint_at_cpu
from graphtrain.engines.devices import resolve_device
from graphtrain.errors import InputError, RunError
from graphtrain.events import log
from graphtrain.files import write_json
from graphtrain.models.building import try_out
from graphtrain.models.pretrained import pretrained_parts
from graphtrain.runs import folder as names
from graphtrain.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from graphtrain.runs.folder import RunFolder
from graphtrain.runs.model_file import Blueprint, save_model
from graphtrain.schema import Config
from graphtrain.spreadsheet import write_csv
from graphtrain.tasks import Task
from graphtrain.training import distributed
from graphtrain.training.fit import build_logger, fit, require_logger
from graphtrain.training.memory import largest_batch_size
from graphtrain.training.module import GraphClassifier

CHECKPOINT_SECONDS = 5.0
METRICS_FORMAT = 1


@dataclass(frozen=True)
class Run:
    """All that is settled before training, so that a wrong config fails before a folder is made."""

    config: Config
    data: Dataset
    split: Split
    blueprint: Blueprint
    graphs: GraphDataset
    engine: Engine

    def fit(
        self, state: Checkpoint, after_epoch: Callable[[GraphClassifier], None] = lambda module: None, **options: Any
    ) -> Checkpoint:
        return fit(self.engine, self.graphs, self.split, self.config.training(), state, after_epoch, **options)

    def logits(self, indices: np.ndarray) -> np.ndarray:
        return self.engine.infer(self.graphs, indices, self.config.eval).logits

    def with_thresholds(self, val_logits: np.ndarray) -> Blueprint:
        if self.config.threshold == "none":
            return self.blueprint
        task = self.blueprint.task.with_thresholds(
            val_logits, self.graphs.targets_of(self.split.val), self.config.threshold
        )
        return replace(self.blueprint, task=task)


def prepare(config: Config, data: Dataset, split: Split) -> Run:
    task, spec = data.task, config.dataset
    if config.class_weights == "balanced":
        task = task.balanced(data.targets[split.train])
    if config.threshold != "none" and task.kind == "multiclass":
        raise InputError(f"threshold={config.threshold} needs a binary or multilabel task, and this one is multiclass.")
    require_logger(config.logger)

    features = fit_features(config, data, split.train)
    reading = spec.read_options().but(label_file=None)
    if data.source.format == "matrices":
        reading = reading.but(correlation=bool(data.graphs.node.names or data.source.ignored))
    blueprint = Blueprint(
        config.model, config.pool.name, features, task, reading, spec.id, data.store.content.is_directed
    )
    graphs = GraphDataset.of(data, features)
    _require_scores(task, graphs, split, config.monitor)
    torch.manual_seed(config.seed)
    network = blueprint.build()
    for part in pretrained_parts(network).values():
        part.fetch_weights()
    if config.model.runs_user_code or pretrained_parts(network):
        try_out(network, config.model, graphs.batch(split.train[:2]))
    device = resolve_device(config.device)
    if team := distributed.launched_team(config.num_devices):
        device = team.device(device)
    elif config.num_devices > 1 and device.index:
        raise InputError("With num_devices, use device=cuda and pick the GPUs with CUDA_VISIBLE_DEVICES.")
    elif device.type == "cuda" and config.num_devices > torch.cuda.device_count():
        raise InputError(
            f"num_devices={config.num_devices}, but torch finds {torch.cuda.device_count()} GPUs here. "
            "For several machines, use torchrun or srun."
        )
    if config.batch_size == "auto":
        config = config.but(batch_size=largest_batch_size(network, graphs, split.train, device))
        log.info("Batch size: %d", config.batch_size)
    if config.eval.batch_size is None:
        config = config.but(eval=config.eval.but(batch_size=config.batch_size))
    size = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    pool = "" if config.model.network or task.of_pairs else f" with {config.pool.name} pooling"
    log.info("Model: %s%s, %s parameters", config.model.name, pool, f"{size:,}")
    engine = choose_engine(config.engine, network, task, device, config.training(), config.num_devices)
    hint_at_cpu(engine, graphs.node_counts, int(config.batch_size))
    return Run(config, data, split, blueprint, graphs, engine)


def _require_scores(task: Task, graphs: GraphDataset, split: Split, monitor: str) -> None:
    for part in PARTS:
        indices = getattr(split, part)
        if len(indices) and not len(graphs.targets_of(indices)):
            raise InputError(
                f"No {part} graph has both an edge to hide and a pair of nodes that no edge joins, so there is "
                "nothing to score. Add graphs, lower link.negatives, or change the split."
            )
    targets = graphs.targets_of(split.val)
    if task.score(np.zeros((len(targets), task.width)), targets)[monitor] is None:
        raise InputError(
            f"monitor={monitor} is undefined on the validation graphs, which have one class or no labels. "
            "Use monitor=loss, or a larger split.val."
        )


def finish(run: Run, folder: RunFolder) -> dict[str, Any]:
    """Train on from the folder's checkpoint, then score the test graphs, once."""
    data, split = run.data, run.split
    write_json(folder / names.SPLIT, split.ids(data))
    state = load_checkpoint(folder / names.CHECKPOINT)
    if state.history:
        log.info("Resuming after epoch %d", len(state.history) - 1)
    state = _fit_with_checkpoints(run, folder, state)
    _write_history(folder, state)

    logits = {"val": run.logits(split.val)}
    blueprint = run.with_thresholds(logits["val"])
    save_model(folder / names.MODEL, blueprint, run.engine.network)
    logits["test"] = run.logits(split.test)
    task = blueprint.task
    scored = {part: score(task, data, run.graphs, part, getattr(split, part), logits[part]) for part in logits}
    write_csv(folder / names.PREDICTIONS, [part.predictions for part in scored.values()])
    if task.of_pairs:
        write_csv(folder / names.GRAPH_SCORES, [part.by_graph for part in scored.values() if part.by_graph is not None])
    metrics = {
        "format": METRICS_FORMAT,
        "engine": run.engine.name,
        "best_epoch": state.best_epoch,
        "data": data.counts(),
    }
    metrics |= {part: found.metrics for part, found in scored.items()}
    if task.multilabel:
        metrics["test_by_task"] = scored["test"].by_task
    if task.thresholds:
        metrics["thresholds"] = dict(zip(task.labels, task.thresholds, strict=True))
    write_json(folder / names.METRICS, metrics)
    return metrics


def _fit_with_checkpoints(run: Run, folder: RunFolder, state: Checkpoint) -> Checkpoint:
    saved_at = -np.inf

    def after_epoch(module: GraphClassifier) -> None:
        nonlocal saved_at
        if module.is_done or time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            save_checkpoint(folder / names.CHECKPOINT, module.checkpoint())
            _write_history(folder, module.state)
            saved_at = time.monotonic()

    def on_stuck(error: RunError) -> None:
        log.error("%s", error)
        folder.record_end("run", error)

    config = run.config
    logger = build_logger(config.logger, folder.path, config.model_dump())
    if config.num_devices == 1:
        return run.fit(state, after_epoch, logger=logger)
    follower = [sys.executable, "-m", "graphtrain.commands.follow", config.device]
    with distributed.leading(config.num_devices, run.engine.device, follower, on_stuck) as team:
        distributed.share((config, run.data.hashes, run.split, state))
        return run.fit(state, after_epoch, logger=logger, team=team)


def _write_history(folder: RunFolder, state: Checkpoint) -> None:
    write_csv(folder / names.HISTORY, [pl.DataFrame(state.history, infer_schema_length=None)])
