"""The Trainer's set-up. Checkpoints, early stopping and progress are ours, so Lightning's are off."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch import loggers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from graphtrain.data.batching import GraphDataset
from graphtrain.data.splits import Split
from graphtrain.engines.base import Engine, is_out_of_memory
from graphtrain.errors import RunError, Terminated, import_extra
from graphtrain.models.network import Network
from graphtrain.models.pretrained import load_changing_state
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.schema import TrainSpec
from graphtrain.training.distributed import Team, ddp_options
from graphtrain.training.module import GraphClassifier


def fit(
    engine: Engine,
    data: GraphDataset,
    split: Split,
    spec: TrainSpec,
    state: Checkpoint,
    after_epoch: Callable[[GraphClassifier], None] = lambda module: None,
    logger: loggers.Logger | None = None,
    team: Team | None = None,
) -> Checkpoint:
    """Train on from `state`, and leave the network with the weights of the best epoch."""
    module = GraphClassifier(engine, data, split, spec, state, after_epoch)
    device = engine.device
    placement: dict[str, Any] = {
        "devices": [device.index] if device.type == "cuda" else 1,
        "plugins": [LightningEnvironment()],
    }
    network = engine.network
    # A batch may have no text or image at all.
    may_skip = not isinstance(network, Network) or network.spec.runs_user_code or bool(network.sides)
    if not module.is_done:
        with _quiet_lightning(), _our_errors(spec):
            lightning.Trainer(
                accelerator=device.type,
                max_epochs=spec.epochs - module.epoch,
                logger=logger or False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                use_distributed_sampler=False,
                **(ddp_options(team, device, may_skip_parameters=may_skip) if team else placement),
            ).fit(module)
    load_changing_state(network.to(device), state.best_weights)
    return state


def require_logger(name: str) -> None:
    if name != "none":
        import_extra(name, name, f"logger={name}")


def build_logger(name: str, folder: Path, config: dict[str, Any]) -> loggers.Logger | None:
    if name == "none":
        return None
    logger: loggers.Logger
    with _quiet_lightning():
        if name == "tensorboard":
            logger = loggers.TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False)
        elif name == "mlflow":
            uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}"
            logger = loggers.MLFlowLogger("graphtrain", run_name=folder.name, tracking_uri=uri)
        else:
            logger = loggers.WandbLogger(
                folder.name, folder, project=os.environ.get("WANDB_PROJECT", "graphtrain"), reinit="create_new"
            )
        logger.log_hyperparams(config)
    return logger


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its notes and tips speak of Trainer arguments that our users do not have."""
    chatty = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in chatty]
    for logger in chatty:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield
    finally:
        for logger, level in zip(chatty, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def _our_errors(spec: TrainSpec) -> Iterator[None]:
    """Lightning turns signals into exits, with status 0 or 1, and leaves its handlers in place."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except SIGTERMException:
        raise Terminated from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        half = max(1, int(spec.batch_size) // 2)
        raise RunError(
            f"Out of memory in training. Try batch_size={half} grad_accumulation={2 * spec.grad_accumulation}, "
            "which takes the same steps, or bound batches with batch_nodes, or lower model.hidden."
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)
