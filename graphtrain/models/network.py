"""The one backbone: input projection, blocks, pool and head."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch_geometric import nn as geometric
from torch_geometric import utils
from torch_geometric.data import Batch

from graphtrain.errors import InputError
from graphtrain.models.layers import Layer, Widths, batch_norm, build_user_class, find_layer, import_class
from graphtrain.models.pools import build_pool
from graphtrain.schema import ModelSpec


class Block(nn.Module):
    """Convolution, norm, ReLU, dropout, residual; then a feed-forward block, if asked for."""

    def __init__(self, layer: Layer, width: int, spec: ModelSpec, widths: Widths) -> None:
        super().__init__()
        self.residual = spec.residual
        self.conv = layer.build(width, spec, widths)
        self.norm = _norm(spec)
        self.dropout = nn.Dropout(spec.dropout)
        self.feed_forward = (
            _perceptron([spec.hidden, 2 * spec.hidden, spec.hidden], spec.dropout) if spec.feed_forward else None
        )

    def forward(self, x: Tensor, inputs: dict[str, Tensor], batch: Batch) -> Tensor:
        out = self.conv(x, **inputs)
        if isinstance(self.norm, geometric.GraphNorm):
            out = self.norm(out, batch.batch, batch.num_graphs)
        elif self.norm is not None:
            out = self.norm(out)
        out = self.dropout(out.relu())
        if self.residual:
            out = out + x
        return out if self.feed_forward is None else out + self.feed_forward(out)


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, pool: str, widths: Widths, outputs: int) -> None:
        super().__init__()
        self.spec, self.pool_name, self.widths, self.layer = spec, pool, widths, find_layer(spec.layer)
        # The canonical GCN and the MLP read the features directly, unless a sum needs equal widths.
        direct = spec.layer in ("gcn", "mlp") and not spec.residual
        self.project = None if direct else nn.Linear(widths.node, spec.hidden)
        self.blocks = nn.ModuleList(
            Block(self.layer, widths.node if direct and i == 0 else spec.hidden, spec, widths)
            for i in range(spec.layers)
        )
        self.virtual_node = nn.ModuleList(
            _perceptron([spec.hidden] * 3, spec.dropout) for _ in range(spec.layers - 1 if spec.virtual_node else 0)
        )
        self.pool, self.pooled_width = build_pool(pool, spec.hidden * (spec.layers if spec.jumping_knowledge else 1))
        self.head = _perceptron(
            [self.pooled_width + widths.graph, *[spec.hidden] * (spec.head_layers - 1), outputs], spec.dropout
        )

    def embed(self, batch: Batch) -> Tensor:
        """[graphs, pooled width]"""
        x = batch.x if self.project is None else self.project(batch.x)
        inputs = {name: batch[name] for name in self.layer.inputs if name in batch}
        if self.layer.wants_self_loops:
            edges = utils.remove_self_loops(batch.edge_index, inputs.get("edge_attr"))
            inputs["edge_index"], inputs["edge_attr"] = utils.add_self_loops(
                *edges, fill_value="mean", num_nodes=len(x)
            )
        states, shared = [], None
        for i, block in enumerate(self.blocks):
            x = block(x, inputs, batch)
            states.append(x)
            if i < len(self.virtual_node):
                # A mean, so that the message does not grow with the graph.
                heard = geometric.global_mean_pool(x, batch.batch, batch.num_graphs)
                shared = self.virtual_node[i](heard if shared is None else heard + shared)
                x = x + shared.index_select(0, batch.batch)
        if self.spec.jumping_knowledge:
            x = torch.cat(states, dim=1)
        return self.pool(x, batch.batch, dim_size=batch.num_graphs)

    def classify(self, pooled: Tensor, batch: Batch) -> Tensor:
        """[graphs, outputs] logits"""
        return self.head(torch.cat([pooled, batch.graph_attr], dim=1) if "graph_attr" in batch else pooled)

    def forward(self, batch: Batch) -> Tensor:
        return self.classify(self.embed(batch), batch)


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
    with scratch_temp_folder():
        return UserNetwork(spec, widths, outputs) if spec.network else Network(spec, pool, widths, outputs)


def try_out(network: nn.Module, spec: ModelSpec, batch: Batch) -> None:
    """Refuse a user's class before training if it cannot run. This also sizes lazy layers."""
    try:
        with torch.no_grad():
            network.eval()(batch)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError) as error:
        shape = "" if spec.network else f" A layer must return model.hidden={spec.hidden} columns for each node."
        raise InputError(
            f"{spec.name} fails on a batch of two graphs: {type(error).__name__}: {error}.{shape}"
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


def _norm(spec: ModelSpec) -> nn.Module | None:
    if spec.norm == "batch":
        return batch_norm(spec.hidden)
    if spec.norm == "layer":
        # PyG's LayerNorm would mix the nodes of a graph, or of a batch.
        return nn.LayerNorm(spec.hidden)
    return geometric.GraphNorm(spec.hidden) if spec.norm == "graph" else None


def _perceptron(widths: list[int], dropout: float) -> nn.Sequential:
    modules: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for width, following in pairwise(widths[1:]):
        modules += [nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, following)]
    return nn.Sequential(*modules)
