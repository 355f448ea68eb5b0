"""The model file: the weights, and all else that prediction needs."""

from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from graphtrain.data.features import Features
from graphtrain.errors import InputError
from graphtrain.models.building import build_network
from graphtrain.runs.tensor_file import read_tensors, write_tensors
from graphtrain.schema import ModelSpec, ReadOptions, RememberedRoles
from graphtrain.tasks import Task

MODEL_FORMAT = 2


@dataclass(frozen=True)
class Blueprint:
    model: ModelSpec
    pool: str
    features: Features
    task: Task
    # How the training data was read, so that new data is read alike.
    reading: ReadOptions
    id_column: str | None
    directed: bool

    def build(self) -> nn.Module:
        return build_network(self.model, self.pool, self.features.widths, self.task.width)

    def read_options(self) -> ReadOptions:
        """What describes the graphs, without what described one file."""
        return ReadOptions(
            directed=self.reading.directed,
            correlation=self.reading.correlation,
            threshold=self.reading.threshold,
            top_k=self.reading.top_k,
            node_type=self.reading.node_type,
            edge_type=self.reading.edge_type,
            ignore=self.reading.ignore,
            columns=RememberedRoles(**self.reading.columns.model_dump()),
            categorical=self.features.categorical,
        )


_BLUEPRINT = TypeAdapter(Blueprint)


def save_model(path: Path, blueprint: Blueprint, network: nn.Module) -> None:
    write_tensors(path, network.state_dict(), {"format": MODEL_FORMAT} | _BLUEPRINT.dump_python(blueprint, mode="json"))


def load_model(path: Path, trust_code: bool) -> tuple[Blueprint, nn.Module]:
    weights, content = read_tensors(path, MODEL_FORMAT)
    try:
        blueprint = _BLUEPRINT.validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{path} describes a model that this graphtrain does not know ({'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}). "
            "Upgrade graphtrain."
        ) from error
    if blueprint.model.runs_user_code:
        require_trust(path, blueprint.model.name, trust_code)
    with torch.random.fork_rng(devices=[]):
        network = blueprint.build()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit {blueprint.model.name}. Has its code changed? {error}"
        ) from error
    return blueprint, network.eval()


def require_trust(path: Path, code: str, trust_code: bool) -> None:
    if not trust_code:
        raise InputError(
            f"{path} names the class {code}, and opening it would import and run that code. "
            "If you trust it, add --trust-code (in Python, trust_code=True)."
        )
