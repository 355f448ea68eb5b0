"""The network that a spec and the data call for: one of ours, or the user's."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from graphtrain.errors import InputError
from graphtrain.models.hetero import HeteroNetwork
from graphtrain.models.layers import Widths, build_user_class, import_class
from graphtrain.models.links import LinkNetwork
from graphtrain.models.network import Network
from graphtrain.schema import ModelSpec


class UserNetwork(nn.Module):
    """A user's whole network, which takes a Batch and returns logits."""

    def __init__(self, spec: ModelSpec, widths: Widths, outputs: int) -> None:
        super().__init__()
        self.name, self.outputs = spec.name, outputs
        self.network = build_user_class(import_class(spec.name, "model.network"), widths.node, outputs, spec, widths)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.network(batch)
        if logits.shape != (batch.num_graphs, self.outputs):
            raise InputError(
                f"{self.name} returned the shape {tuple(logits.shape)} for {batch.num_graphs} graphs. "
                f"It must return ({batch.num_graphs}, {self.outputs}): a row of logits for each graph."
            )
        return logits


def build_network(spec: ModelSpec, pool: str, widths: Widths, outputs: int) -> nn.Module:
    kind = LinkNetwork if widths.pairs else HeteroNetwork if widths.types else Network
    with scratch_temp_folder():
        return UserNetwork(spec, widths, outputs) if spec.network else kind(spec, pool, widths, outputs)


def try_out(network: nn.Module, spec: ModelSpec, batch: Batch) -> None:
    """Refuse a user's class or encoder before training if it cannot run. This also sizes lazy layers."""
    try:
        with torch.no_grad():
            network.eval()(batch)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        shape = f" A layer must return model.hidden={spec.hidden} columns for each node." * (
            spec.runs_user_code and not spec.network
        )
        raise InputError(
            f"{spec.name if spec.runs_user_code else 'The pretrained encoder'} fails on a batch of two graphs: "
            f"{type(error).__name__}: {error}.{shape}"
        ) from error


@contextmanager
def scratch_temp_folder() -> Iterator[None]:
    """PyG writes a module to the temp folder for each layer class, and never removes it."""
    previous = tempfile.tempdir
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        try:
            yield
        finally:
            tempfile.tempdir = previous
