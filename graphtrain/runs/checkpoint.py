"""The state of training at the end of an epoch. Random state follows from the seed and epoch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from graphtrain.errors import InputError
from graphtrain.files import writing
from graphtrain.runs.tensor_file import read_tensors, write_tensors

CHECKPOINT_FORMAT = 1
_GROUPS = ("weights", "best_weights", "optimizer")


@dataclass
class Checkpoint:
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    # By "parameter index/name".
    optimizer: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    tensors = {f"{group}/{name}": tensor for group in _GROUPS for name, tensor in getattr(checkpoint, group).items()}
    content = {
        "format": CHECKPOINT_FORMAT,
        "history": checkpoint.history,
        "best_epoch": checkpoint.best_epoch,
        "scaler": checkpoint.scaler,
    }
    write_tensors(path, tensors, content)


def load_checkpoint(path: Path) -> Checkpoint:
    """An empty checkpoint if there is no file."""
    if not path.exists():
        return Checkpoint()
    try:
        tensors, content = read_tensors(path, CHECKPOINT_FORMAT)
    except InputError as error:
        raise InputError(f"{error} Without that file, the run resumes from its start.") from error
    checkpoint = Checkpoint(content["history"], content["best_epoch"], content["scaler"])
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        getattr(checkpoint, group)[name] = tensor
    return checkpoint
