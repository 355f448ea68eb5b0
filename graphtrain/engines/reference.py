"""PyG layers and autograd. This engine defines the result that the others must match."""

import multiprocessing
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from graphtrain.data.batching import Draw, GraphDataset, PackedLoader, in_batches
from graphtrain.engines.base import Engine, Outputs, Step, Training, is_out_of_memory
from graphtrain.engines.embeddings import use_cached_embeddings
from graphtrain.errors import InputError, RunError
from graphtrain.events import log
from graphtrain.models.network import Network
from graphtrain.schema import EvalSpec

# Up to these sizes, eval.mode=auto takes a split as one batch.
FULL_BATCH_NODES = 20_000
FULL_BATCH_EDGES = 100_000
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class ReferenceEngine(Engine):
    name = "reference"

    def infer(self, data: GraphDataset, indices: np.ndarray, spec: EvalSpec, embeddings: bool = False) -> Outputs:
        if embeddings and not isinstance(self.network, Network):
            raise InputError("--embeddings needs the built-in backbone, and this model is a network of your own.")
        is_small = (
            data.node_counts[indices].sum() <= FULL_BATCH_NODES and data.edge_counts[indices].sum() <= FULL_BATCH_EDGES
        )
        # Texts and images take memory that the counts of nodes and edges do not show.
        is_small = is_small and not data.sides.inputs
        use_cached_embeddings(self.network, data, self.device)
        size = len(indices) if spec.mode == "full" or (spec.mode == "auto" and is_small) else spec.batch_size or 32
        self.network.eval()
        while True:
            try:
                return self._infer(data, in_batches(indices, size), embeddings)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise RunError("Out of memory on a single graph. Use a smaller model, or device=cpu.") from error
            size = (min(size, len(indices)) + 1) // 2
            log.warning(
                "Out of memory in evaluation: trying batches of %d. "
                "Set eval.mode=accumulate and eval.batch_size to start there",
                size,
            )

    @torch.no_grad()
    def _infer(self, data: GraphDataset, batches: list[np.ndarray], embeddings: bool) -> Outputs:
        logits, pooled = [], []
        for indices in batches:
            batch = data.batch(indices).to(self.device)
            if embeddings and isinstance(self.network, Network):
                pooled.append(self.network.embed(batch))
                logits.append(self.network.classify(pooled[-1], batch))
            else:
                logits.append(self.network(batch))
        return Outputs(torch.cat(logits).cpu().numpy(), torch.cat(pooled).cpu().numpy() if pooled else None)

    def start_training(self, training: Training) -> None:
        super().start_training(training)
        workers, pin = training.spec.num_workers, training.spec.pin_memory
        use_cached_embeddings(self.network, training.data, self.device)
        self._sampler: list[Draw] = []
        self._loader = PackedLoader(
            training.data,
            self._sampler,
            training.spec.seed,
            num_workers=workers,
            # The platform's own way to start them: inside a job, the default is joblib's, which torch cannot use.
            multiprocessing_context=multiprocessing.get_all_start_methods()[0] if workers else None,
            persistent_workers=workers > 0,
            pin_memory=self.device.type == "cuda" and pin is not False,
        )

    def start_epoch(self, steps: list[Step], seed: int) -> None:
        super().start_epoch(steps, seed + self.training.rank)
        self._sampler[:] = [Draw(self._share(indices)[0], seed) for step in steps for indices in step.batches]
        self._batches: Iterator[Batch] = iter(self._loader)

    def _share(self, indices: np.ndarray) -> tuple[np.ndarray, int]:
        """This process's graphs of a batch, and the factor that undoes DDP's mean of gradients."""
        own = indices[self.training.rank :: self.training.ranks]
        # With no graph of its own, a process must still join the others' backward pass.
        return (own, self.training.ranks) if len(own) else (indices[:1], 0)

    def train(self, steps: list[Step]) -> Tensor:
        training = self.training
        dtype = _AUTOCAST.get(training.spec.precision)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        self.network.train()
        for step in steps:
            step_weight = sum(float(training.weights[indices].sum()) for indices in step.batches) or 1.0
            for indices in step.batches:
                batch = next(self._batches)
                own, factor = self._share(indices)
                # A graph with pairs weighs as much as it has pairs, so each of those weighs 1.
                shares = np.ones(1, dtype=np.float32) if self.task.of_pairs else training.weights[own]
                weights = torch.from_numpy(shares * (factor / step_weight))
                if self.device.type != "cpu":
                    batch, weights = (
                        batch.to(self.device, non_blocking=True),
                        weights.to(self.device, non_blocking=True),
                    )
                with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                    logits = self.network(batch)
                targets = batch.edge_label if self.task.of_pairs else batch.y
                loss = (self.task.losses(logits.float(), targets) * weights).sum()
                training.backward(training.scaler.scale(loss) if training.scaler else loss)
                total.add_(loss.detach(), alpha=step_weight / training.ranks)
            self._update(step.lr)
        return total

    def _update(self, lr: float | Tensor) -> None:
        optimizer, scaler, clip = (self.training.optimizer, self.training.scaler, self.training.spec.grad_clip)
        own, *pretrained = optimizer.param_groups
        own["lr"] = lr
        for group in pretrained:
            group["lr"] = lr * self.training.spec.finetune_lr / self.training.spec.lr
        if clip is not None:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
