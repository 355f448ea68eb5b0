"""The one backbone: input projection, blocks, pool and head."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric import nn as geometric
from torch_geometric import utils
from torch_geometric.data import Batch

from graphtrain.models.layers import Layer, Widths, batch_norm, find_layer
from graphtrain.models.pools import build_pool
from graphtrain.models.sides import SideEncoder, standardised_linear
from graphtrain.schema import ModelSpec


class Nodes(NamedTuple):
    """A batch as the blocks see it."""

    x: Tensor
    # What the layer takes after x.
    inputs: dict[str, Any]
    graph_of: Tensor
    graphs: int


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

    def forward(self, x: Tensor, nodes: Nodes) -> Tensor:
        out = self.conv(x, **nodes.inputs)
        if isinstance(self.norm, geometric.GraphNorm):
            out = self.norm(out, nodes.graph_of, nodes.graphs)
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
        self.project = self._build_projection()
        self.blocks = nn.ModuleList(
            Block(self.layer, widths.node if self.project is None and i == 0 else spec.hidden, spec, widths)
            for i in range(spec.layers)
        )
        self.virtual_node = nn.ModuleList(
            _perceptron([spec.hidden] * 3, spec.dropout) for _ in range(spec.layers - 1 if spec.virtual_node else 0)
        )
        self.pool, self.pooled_width = self._build_pool(spec.hidden * (spec.layers if spec.jumping_knowledge else 1))
        self.sides = nn.ModuleDict({name: SideEncoder(name, side, spec.hidden) for name, side in widths.sides.items()})
        self.gate = standardised_linear(self.pooled_width, spec.hidden) if self.sides else None
        # A linear head could only add up what its inputs say apart.
        depth = max(spec.head_layers, 2 if widths.sides or widths.pairs else 1)
        joined = self.pooled_width + widths.graph + 2 * spec.hidden * len(self.sides)
        self.head = _perceptron([joined, *[spec.hidden] * (depth - 1), outputs], spec.dropout)

    def _build_projection(self) -> Any:
        # The canonical GCN and the MLP read the features directly, unless a sum needs equal widths.
        direct = self.spec.layer in ("gcn", "mlp") and not self.spec.residual
        return None if direct else nn.Linear(self.widths.node, self.spec.hidden)

    def _build_pool(self, width: int) -> tuple[Any, int]:
        return build_pool(self.pool_name, width)

    def _read(self, batch: Batch) -> Nodes:
        x = batch.x if self.project is None else self.project(batch.x)
        inputs = {name: batch[name] for name in self.layer.inputs if name in batch}
        if self.layer.wants_self_loops:
            edges = utils.remove_self_loops(batch.edge_index, inputs.get("edge_attr"))
            inputs["edge_index"], inputs["edge_attr"] = utils.add_self_loops(
                *edges, fill_value="mean", num_nodes=len(x)
            )
        return Nodes(x, inputs, batch.batch, batch.num_graphs)

    def node_states(self, batch: Batch) -> Tensor:
        nodes = self._read(batch)
        x, states, shared = nodes.x, [], None
        for i, block in enumerate(self.blocks):
            x = block(x, nodes)
            states.append(x)
            if i < len(self.virtual_node):
                # A mean, so that the message does not grow with the graph.
                heard = geometric.global_mean_pool(x, nodes.graph_of, nodes.graphs)
                shared = self.virtual_node[i](heard if shared is None else heard + shared)
                x = x + shared.index_select(0, nodes.graph_of)
        return torch.cat(states, dim=1) if self.spec.jumping_knowledge else x

    def embed(self, batch: Batch) -> Tensor:
        """[graphs, pooled width]"""
        return self.pool(self.node_states(batch), batch.batch, dim_size=batch.num_graphs)

    def context(self, batch: Batch) -> list[Tensor]:
        """What is known of each graph besides its nodes and edges."""
        return [*([batch.graph_attr] if self.widths.graph else []), *(side(batch) for side in self.sides.values())]

    def decide(self, pooled: Tensor, context: list[Tensor]) -> Tensor:
        if self.gate is not None:
            # Without the products, a label that needs both inputs gives the first steps no gradient to follow.
            gate = self.gate(pooled)
            context = [*context, *(gate * side for side in context[-len(self.sides) :])]
        return self.head(torch.cat([pooled, *context], dim=1) if context else pooled)

    def classify(self, pooled: Tensor, batch: Batch) -> Tensor:
        """[graphs, outputs] logits"""
        return self.decide(pooled, self.context(batch))

    def forward(self, batch: Batch) -> Tensor:
        return self.classify(self.embed(batch), batch)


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
