"""The message-passing layers, all PyG's own, and the way in for a user's."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric import nn as geometric

from graphtrain.errors import InputError, suggest
from graphtrain.models.pretrained import Backbone
from graphtrain.schema import ModelSpec

EDGE_INPUTS = ("edge_attr", "edge_weight", "edge_type")


@dataclass(frozen=True)
class TypedEdges:
    # The source's type, the relation's name and the target's type.
    key: tuple[str, str, str]
    width: int
    lacks_reverse: bool


@dataclass(frozen=True)
class PairInputs:
    features: int
    directed: bool


@dataclass(frozen=True)
class Side:
    backbone: Backbone | None
    vocabulary: int = 0


@dataclass(frozen=True)
class Widths:
    """The sizes of a network's inputs; 0 where the data has none or the network uses none."""

    node: int
    edge: int = 0
    relations: int = 0
    graph: int = 0
    # For graphs with types, in place of the first three.
    types: dict[str, int] = field(default_factory=dict)
    typed_edges: tuple[TypedEdges, ...] = ()
    pairs: PairInputs | None = None
    sides: dict[str, Side] = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    # Takes the input width, the spec and the data's widths.
    build: Callable[[int, ModelSpec, Widths], nn.Module]
    # The fields of a batch that `forward` takes by name, after x.
    inputs: tuple[str, ...]
    # Whether the network adds self-loops for it, once, where each layer would do so again.
    wants_self_loops: bool = False


def batch_norm(width: int) -> nn.Module:
    return geometric.BatchNorm(width, allow_single_element=True)


def _gin(width: int, spec: ModelSpec, widths: Widths) -> nn.Module:
    # As in the GIN paper, batch norm also sits inside the perceptron.
    norm = [batch_norm(spec.hidden)] if spec.norm == "batch" else []
    update = nn.Sequential(nn.Linear(width, spec.hidden), *norm, nn.ReLU(), nn.Linear(spec.hidden, spec.hidden))
    return geometric.GINEConv(update, edge_dim=widths.edge) if widths.edge else geometric.GINConv(update)


def _gat(width: int, spec: ModelSpec, widths: Widths) -> nn.Module:
    return geometric.GATConv(
        width, spec.hidden // spec.heads, spec.heads, edge_dim=widths.edge or None, add_self_loops=False
    )


def _gps(width: int, spec: ModelSpec, widths: Widths) -> nn.Module:
    # The block around it normalises, as model.norm says.
    return geometric.GPSConv(width, _gin(width, spec, widths), heads=spec.heads, norm=None)


def _rgcn(width: int, spec: ModelSpec, widths: Widths) -> nn.Module:
    return geometric.RGCNConv(width, spec.hidden, widths.relations, num_bases=spec.num_bases)


class RelationConv(nn.Module):
    """A linear map for each node type, plus a convolution for each relation and for each missing reverse."""

    def __init__(self, width: int, spec: ModelSpec, widths: Widths) -> None:
        super().__init__()
        kinds = list(widths.types)
        self.routes: list[tuple[int, int, int, bool]] = []
        self.roots = nn.ModuleList(nn.Linear(width, spec.hidden) for _ in kinds)
        self.convs = nn.ModuleList()
        for i, edges in enumerate(widths.typed_edges):
            source, target = (kinds.index(name) for name in edges.key[::2])
            for route in [(i, source, target, False), (i, target, source, True)][: 1 + edges.lacks_reverse]:
                # With no bias, a relation adds nothing to the nodes that it does not reach.
                update = nn.Linear(width, spec.hidden, bias=False)
                self.convs.append(
                    geometric.GINEConv(update, edge_dim=edges.width) if edges.width else geometric.GINConv(update)
                )
                self.routes.append(route)

    def forward(self, x: Tensor, sizes: list[int], edges: list[Any]) -> Tensor:
        parts = x.split(sizes)
        out = [root(part) for root, part in zip(self.roots, parts, strict=True)]
        for conv, (i, source, target, is_reverse) in zip(self.convs, self.routes, strict=True):
            index = edges[i].edge_index.flip(0) if is_reverse else edges[i].edge_index
            features = [edges[i].edge_attr] if "edge_attr" in edges[i] else []
            out[target] = out[target] + conv(
                (parts[source], None), index, *features, size=(sizes[source], sizes[target])
            )
        return torch.cat(out)


LAYERS = {
    "gcn": Layer(lambda width, spec, _: geometric.GCNConv(width, spec.hidden), ("edge_index", "edge_weight")),
    "gin": Layer(_gin, ("edge_index",)),
    "gine": Layer(_gin, ("edge_index", "edge_attr")),
    "sage": Layer(lambda width, spec, _: geometric.SAGEConv(width, spec.hidden), ("edge_index",)),
    "graphconv": Layer(lambda width, spec, _: geometric.GraphConv(width, spec.hidden), ("edge_index", "edge_weight")),
    "gat": Layer(_gat, ("edge_index", "edge_attr"), wants_self_loops=True),
    "rgcn": Layer(_rgcn, ("edge_index", "edge_type")),
    "gps": Layer(_gps, ("edge_index", "batch", "edge_attr")),
    "hetero": Layer(RelationConv, ("edge_index", "edge_attr", "edge_type")),
    "mlp": Layer(lambda width, spec, _: nn.Linear(width, spec.hidden), ()),
}


def import_class(path: str, key: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {key}={path}: {error}. Give it as module.Class, with the module in the "
            "working folder, in --config-dir or on PYTHONPATH."
        ) from error


def build_user_class(cls: Any, first: int, second: int, spec: ModelSpec, widths: Widths) -> nn.Module:
    """`cls(first, second, **model.args)`, with the sizes from the data that its signature asks for."""
    offered = {"edge_dim": widths.edge, "num_relations": widths.relations, "graph_dim": widths.graph}
    accepted = inspect.signature(cls.__init__).parameters
    sizes = {name: size for name, size in offered.items() if size and name in accepted}
    try:
        return cls(first, second, **sizes | spec.args)
    except TypeError as error:
        raise InputError(
            f"Cannot build {spec.name}({first}, {second}, ...): {error}. Give its other arguments in model.args."
        ) from error


def find_layer(name: str) -> Layer:
    if name in LAYERS:
        return LAYERS[name]
    if "." not in name:
        raise InputError(f"model.layer={name} is not a built-in layer or a module.Class. {suggest(name, LAYERS)}")
    cls = import_class(name, "model.layer")
    accepted = inspect.signature(cls.forward).parameters
    inputs = tuple(key for key in ("edge_index", "batch", *EDGE_INPUTS) if key in accepted)
    return Layer(lambda width, spec, widths: build_user_class(cls, width, spec.hidden, spec, widths), inputs)


def edge_inputs(spec: ModelSpec) -> tuple[str, ...]:
    """A user's whole network gets every edge input that the data has."""
    return EDGE_INPUTS if spec.network else find_layer(spec.layer).inputs
