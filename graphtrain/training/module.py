"""The one LightningModule."""

import math
import time
from collections.abc import Callable
from typing import Any

import lightning
import numpy as np
import torch

from graphtrain.data.batching import GraphDataset, epoch_order, make_batches
from graphtrain.data.graphs import BLOCK_SIZE
from graphtrain.data.splits import Split
from graphtrain.engines.base import Engine, Step, Training
from graphtrain.errors import RunError
from graphtrain.events import progress
from graphtrain.models.pretrained import changing_state, load_changing_state
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.schema import TrainSpec
from graphtrain.training.memory import PeakMemory
from graphtrain.training.optimizers import build_optimizer, learning_rates

# A text or an image counts as this many nodes, so that progress shows and signals are heard.
_SIDE_COST = 5_000


class GraphClassifier(lightning.LightningModule):
    """A Lightning step costs more than a small batch does, so each carries many optimiser steps.

    It is handed the training and validation graphs only. `after_epoch` may ask for `checkpoint()`.
    """

    def __init__(
        self,
        engine: Engine,
        data: GraphDataset,
        split: Split,
        spec: TrainSpec,
        state: Checkpoint,
        after_epoch: Callable[["GraphClassifier"], None],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network, self.engine, self.data, self.spec = engine.network, engine, data, spec
        self.train_graphs, self.val_graphs, self.val_targets = (split.train, split.val, data.targets_of(split.val))
        self.state, self.after_epoch = state, after_epoch
        self.weights = data.loss_weights(engine.task)
        size = data.node_counts[split.train].sum() + data.edge_counts[split.train].sum()
        self.stints = math.ceil((size + _SIDE_COST * len(split.train) * len(data.sides.inputs)) / BLOCK_SIZE)
        self.memory = PeakMemory(engine.device)
        self.scaler = torch.amp.GradScaler(engine.device.type) if spec.precision == "16-mixed" else None
        if state.history:
            load_changing_state(self.network, state.weights)
            if self.scaler:
                self.scaler.load_state_dict(state.scaler)

    @property
    def epoch(self) -> int:
        """The number of finished epochs, those before an interruption included."""
        return len(self.state.history)

    @property
    def badness(self) -> list[float]:
        """The monitored value of each epoch, signed so that lower is better."""
        sign = 1 if self.spec.monitor == "loss" else -1
        return [sign * row[f"val_{self.spec.monitor}"] for row in self.state.history]

    @property
    def is_done(self) -> bool:
        waited = self.epoch - 1 - self.state.best_epoch
        return self.epoch >= self.spec.epochs or (self.spec.patience is not None and waited >= self.spec.patience)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = build_optimizer(self.network, self.spec)
        saved: dict[int, dict[str, Any]] = {}
        for key, tensor in self.state.optimizer.items():
            index, _, name = key.partition("/")
            saved.setdefault(int(index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved})
        return self.optimizer

    def train_dataloader(self) -> range:
        return range(self.stints)

    def on_train_start(self) -> None:
        rank, ranks = self.global_rank, self.trainer.world_size
        # Only DDP needs to hear of a backward pass.
        backward = self.manual_backward if ranks > 1 else torch.Tensor.backward
        self.engine.start_training(
            Training(self.data, self.weights, self.optimizer, self.spec, backward, self.scaler, rank, ranks)
        )

    def on_train_epoch_start(self) -> None:
        self._started = time.perf_counter()
        batches = make_batches(epoch_order(self.train_graphs, self.spec.seed, self.epoch), self.data, self.spec)
        size = self.spec.grad_accumulation
        windows = [batches[start : start + size] for start in range(0, len(batches), size)]
        self._steps = list(map(Step, windows, learning_rates(self.spec, len(windows), self.badness).tolist()))
        self._loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.engine.start_epoch(
            self._steps, int(np.random.SeedSequence([self.spec.seed, self.epoch]).generate_state(1)[0])
        )

    def training_step(self, stint: int) -> None:
        first, stop = (math.ceil(len(self._steps) * edge / self.stints) for edge in (stint, stint + 1))
        if stop > first:
            self._loss += self.engine.train(self._steps[first:stop])
        if self.stints > 1:
            self._show_progress((stint + 1) / self.stints)

    def on_train_epoch_end(self) -> None:
        total = self.trainer.strategy.reduce(self._loss, reduce_op="sum")
        train_loss = float(total) / max(float(self.weights[self.train_graphs].sum(dtype=np.float64)), 1e-12)
        if not math.isfinite(train_loss):
            raise RunError(
                f"The training loss turned NaN or infinite in epoch {self.epoch}. Lower lr, or set grad_clip=1."
            )
        # One process scores the validation graphs, so that none is padded in and counted twice.
        row = self.trainer.strategy.broadcast(self._validate(train_loss) if self.global_rank == 0 else None)
        assert row is not None
        self.state.history.append(row)
        badness = self.badness
        if self.epoch == 1 or badness[-1] < badness[self.state.best_epoch]:
            self.state.best_epoch = self.epoch - 1
            self.state.best_weights = {name: tensor.clone() for name, tensor in changing_state(self.network).items()}
        self.trainer.should_stop = self.is_done
        if self.global_rank == 0:
            for logger in self.loggers:
                logger.log_metrics({name: value for name, value in row.items() if value is not None}, row["epoch"])
            self._show_progress(0)
            self.after_epoch(self)

    def _validate(self, train_loss: float) -> dict[str, Any]:
        trained = time.perf_counter()
        logits = self.engine.infer(self.data, self.val_graphs, self.spec.eval).logits
        scores = {f"val_{name}": value for name, value in self.engine.task.score(logits, self.val_targets).items()}
        times = {"train_seconds": trained - self._started, "epoch_seconds": time.perf_counter() - self._started}
        return {"epoch": self.epoch, "train_loss": train_loss} | scores | times | self.memory.read()

    def _show_progress(self, share: float) -> None:
        detail = ""
        if self.state.history:
            name = f"val_{self.spec.monitor}"
            detail = f"epoch {self.epoch}, best {name} {self.state.history[self.state.best_epoch][name]:.3f}"
        progress("Training", self.epoch + share, self.spec.epochs, detail)

    def checkpoint(self) -> Checkpoint:
        self.state.weights = changing_state(self.network)
        self.state.scaler = self.scaler.state_dict() if self.scaler else {}
        saved = self.optimizer.state_dict()["state"]
        self.state.optimizer = {
            f"{i}/{name}": value for i, entry in saved.items() for name, value in entry.items() if value is not None
        }
        return self.state
