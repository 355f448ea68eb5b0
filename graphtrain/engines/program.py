"""A network as a short list of primitives, which is all that the fast engines know of models."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch_geometric import nn as geometric

from graphtrain.models.network import Block, Network

# How each layer weighs a node's neighbours and the node itself.
AGGREGATIONS = {
    "gcn": "gcn",
    "gin": "sum_with_self",
    "gine": "sum_with_self",
    "sage": "mean",
    "graphconv": "sum",
    "mlp": "none",
}
_POOLS = {"mean": ["mean"], "add": ["add"], "max": ["max"], "mean_add_max": ["mean", "add", "max"]}
Kind = Literal[
    "embed",
    "dense",
    "aggregate",
    "edge_aggregate",
    "batch_norm",
    "layer_norm",
    "dropout",
    "add",
    "pool",
    "spread",
    "graph_attr",
]


class Unsupported(Exception):
    """Why a fast engine cannot run a config."""


class Value(NamedTuple):
    """A matrix with a row for each node, or for each graph."""

    number: int
    width: int
    of_graphs: bool


@dataclass(frozen=True)
class Op:
    """out = relu?(kind(source, weight) + bias + addend)"""

    kind: Kind
    out: Value
    source: Value | None = None
    addend: Value | None = None
    weight: Tensor | None = None
    # The first input column of `weight` that `source` meets: a concatenation is a sum of products.
    first_column: int = 0
    bias: Tensor | None = None
    relu: bool = False
    # The pool's name, the dropout rate, or the norm's module.
    detail: Any = None


@dataclass(frozen=True)
class Program:
    ops: list[Op]
    aggregation: str
    pooled: list[Value]

    @property
    def logits(self) -> Value:
        return self.ops[-1].out

    @property
    def couples_graphs(self) -> bool:
        return any(op.kind == "batch_norm" for op in self.ops)


def trace(network: nn.Module) -> Program:
    """Mirrors `Network.forward`, on the same parameters."""
    if not isinstance(network, Network):
        raise Unsupported("the network is your own")
    if network.widths.pairs or network.widths.sides:
        raise Unsupported("the fast engine has no links, texts or images")
    spec = network.spec
    for key, value, covered in (
        ("layer", spec.layer, AGGREGATIONS),
        ("pool", network.pool_name, _POOLS),
        ("norm", spec.norm, ("none", "batch", "layer")),
    ):
        if value not in covered:
            raise Unsupported(f"the fast engine has no {value} {key}")
    tracer = _Tracer()
    x = None if network.project is None else tracer.linear(None, network.project)
    states, shared = [], None
    for i, block in enumerate(network.blocks):
        assert isinstance(block, Block)
        x = tracer.block(x, block)
        states.append(x)
        if i < len(network.virtual_node):
            heard = tracer.pool(x, "mean")
            shared = tracer.perceptron(
                [heard if shared is None else tracer.add(heard, shared)], network.virtual_node[i]
            )
            x = tracer.emit("spread", x.width, False, source=shared, addend=x)
    pooled = [
        tracer.pool(state, mode)
        for mode in _POOLS[network.pool_name]
        for state in (states if spec.jumping_knowledge else states[-1:])
    ]
    extra = network.widths.graph
    tracer.perceptron([*pooled, *([tracer.emit("graph_attr", extra, True)] if extra else [])], network.head)
    return Program(tracer.ops, AGGREGATIONS[spec.layer], pooled)


class _Tracer:
    """A source of None stands for the sparse node features."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def emit(self, kind: Kind, width: int, of_graphs: bool, **fields: Any) -> Value:
        self.ops.append(Op(kind, Value(len(self.ops), width, of_graphs), **fields))
        return self.ops[-1].out

    def like(self, kind: Kind, source: Value, **fields: Any) -> Value:
        return self.emit(kind, source.width, source.of_graphs, source=source, **fields)

    def linear(self, source: Value | None, layer: Any, **fields: Any) -> Value:
        fields = {"source": source, "weight": layer.weight, "bias": layer.bias} | fields
        return self.emit(
            "dense" if source else "embed", len(layer.weight), source is not None and source.of_graphs, **fields
        )

    def relu(self) -> None:
        self.ops[-1] = replace(self.ops[-1], relu=True)

    def dropout(self, source: Value, module: nn.Dropout) -> Value:
        return self.like("dropout", source, detail=module.p) if module.p else source

    def norm(self, source: Value, module: nn.Module) -> Value:
        norm: Any = getattr(module, "module", module)
        return self.like(
            "layer_norm" if isinstance(norm, nn.LayerNorm) else "batch_norm",
            source,
            weight=norm.weight,
            bias=norm.bias,
            detail=norm,
        )

    def add(self, source: Value, addend: Value) -> Value:
        return self.like("add", source, addend=addend)

    def pool(self, source: Value, mode: str) -> Value:
        return self.emit("pool", source.width, True, source=source, detail=mode)

    def perceptron(self, pieces: list[Value], modules: Any) -> Value:
        """`modules` on the concatenation of `pieces`."""
        x, column = self.linear(pieces[0], modules[0]), pieces[0].width
        for piece in pieces[1:]:
            x = self.linear(piece, modules[0], bias=None, addend=x, first_column=column)
            column += piece.width
        for module in modules[1:]:
            if isinstance(module, nn.ReLU):
                self.relu()
            elif isinstance(module, nn.Dropout):
                x = self.dropout(x, module)
            else:
                x = self.linear(x, module) if isinstance(module, nn.Linear) else self.norm(x, module)
        return x

    def conv(self, x: Value | None, conv: Any) -> Value:
        if isinstance(conv, nn.Linear):
            return self.linear(x, conv)
        if isinstance(conv, geometric.GCNConv):
            return self.like("aggregate", self.linear(x, conv.lin), bias=conv.bias)
        assert x is not None
        if isinstance(conv, geometric.GINEConv):
            return self.perceptron(
                [self.like("edge_aggregate", x, weight=conv.lin.weight, bias=conv.lin.bias)], conv.nn
            )
        if isinstance(conv, geometric.GINConv):
            return self.perceptron([self.like("aggregate", x)], conv.nn)
        neighbours, root = (
            (conv.lin_l, conv.lin_r) if isinstance(conv, geometric.SAGEConv) else (conv.lin_rel, conv.lin_root)
        )
        return self.linear(x, root, addend=self.linear(self.like("aggregate", x), neighbours))

    def block(self, x: Value | None, block: Block) -> Value:
        out = self.conv(x, block.conv)
        if block.norm is not None:
            out = self.norm(out, block.norm)
        self.relu()
        out = self.dropout(out, block.dropout)
        if block.residual and x is not None:
            out = self.add(out, x)
        return out if block.feed_forward is None else self.add(out, self.perceptron([out], block.feed_forward))
