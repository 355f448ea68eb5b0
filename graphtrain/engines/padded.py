"""A program on batches of fixed shape, in torch operations that never wait for the device.

A batch is assembled on the device from the numbers of its graphs. Padding nodes belong to one
extra graph and padding edges join the last padding node to itself, so nothing real hears of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphtrain.data.encoded import Encoded
from graphtrain.engines.program import Op, Program, Value

NO_GRAPH = -1


class Shape(NamedTuple):
    graphs: int
    nodes: int
    edges: int


def bucket(size: int) -> int:
    """The next size above `size` in a series with four steps to an octave."""
    step = max(64, 1 << max(size.bit_length() - 3, 0))
    return (size // step + 1) * step


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, which is the only copy that does not make the host wait."""
    tensor = torch.tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class DeviceGraphs:
    """Encoded graphs on a device. Each array ends in a row of zeros, which padding reads."""

    def __init__(self, encoded: Encoded, device: torch.device) -> None:
        def upload(array: np.ndarray | None) -> Any:
            return (
                None
                if array is None
                else to_device(np.concatenate([array, np.zeros((1, *array.shape[1:]), array.dtype)]), device)
            )

        self.device = device
        self.node_starts, self.node_counts = (upload(encoded.node_ptr[:-1]), upload(np.diff(encoded.node_ptr)))
        self.edge_starts, self.edge_counts = (upload(encoded.edge_ptr[:-1]), upload(np.diff(encoded.edge_ptr)))
        self.edges, self.edge_weight, self.graph_attr = (
            upload(encoded.edges),
            upload(encoded.edge_weight),
            upload(encoded.graph_attr),
        )
        self.sparse = {
            name: (upload(rows.slots), upload(rows.values), rows.width)
            for name, rows in (("x", encoded.x), ("edge_attr", encoded.edge_attr))
            if rows is not None
        }

    def _rows(self, starts: Tensor, counts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """For `size` places: the graph of each, its row in the store, and where each graph begins."""
        ends, places = counts.cumsum(0), torch.arange(size, device=self.device)
        owners = torch.searchsorted(ends, places, right=True)
        begins = functional.pad(ends - counts, (0, 1))
        rows = places + (functional.pad(starts, (0, 1)) - begins)[owners]
        return owners, torch.where(owners < len(counts), rows, -1), begins

    def _dense(self, name: str, rows: Tensor) -> Tensor | None:
        if name not in self.sparse:
            return None
        slots, values, width = self.sparse[name]
        return values.new_zeros((len(rows), width)).scatter_(1, slots[rows].long(), values[rows])

    def batch(self, graphs: Tensor, shape: Shape) -> "PaddedBatch":
        """`graphs` is padded with NO_GRAPH, and `shape` leaves room for one more node at least."""
        counts = self.node_counts[graphs]
        owners, nodes, begins = self._rows(self.node_starts[graphs], counts, shape.nodes)
        edge_owners, edges, _ = self._rows(self.edge_starts[graphs], self.edge_counts[graphs], shape.edges)
        is_edge = edges >= 0
        source, target = torch.where(
            is_edge[:, None], self.edges[edges] + begins[edge_owners, None], shape.nodes - 1
        ).unbind(1)
        weights = is_edge.float() if self.edge_weight is None else self.edge_weight[edges]
        graph_attr = None if self.graph_attr is None else self.graph_attr[graphs]
        x = self._dense("x", nodes)
        assert x is not None
        return PaddedBatch(
            x,
            (nodes >= 0).float()[:, None],
            owners,
            counts,
            source,
            target,
            weights,
            self._dense("edge_attr", edges),
            graph_attr,
        )


@dataclass(frozen=True)
class PaddedBatch:
    x: Tensor
    mask: Tensor  # [nodes, 1]: 1 for a real node
    owners: Tensor
    counts: Tensor
    source: Tensor
    target: Tensor
    weights: Tensor  # 0 for a padding edge
    edge_attr: Tensor | None
    graph_attr: Tensor | None


def forward(program: Program, batch: PaddedBatch) -> Tensor:
    """The logits in training mode, with a row for each place in the batch."""
    factors = _factors(program.aggregation, batch)
    values: dict[Value | None, Any] = {None: batch.x}
    for op in program.ops:
        out = _apply(op, values[op.source], batch, *factors)
        if op.addend is not None:
            out = out + values[op.addend]
        values[op.out] = out.relu() if op.relu else out
    return values[program.logits]


def _factors(aggregation: str, batch: PaddedBatch) -> tuple[Tensor, Tensor]:
    """What each node takes of itself [nodes, 1], and along each edge [edges, 1]."""
    weights, source, target = batch.weights, batch.source, batch.target
    own = torch.full_like(batch.mask[:, 0], aggregation in ("gcn", "sum_with_self"))
    if aggregation == "gcn":
        # As in PyG: a node's last self-loop replaces the one that GCN adds.
        is_loop = source == target
        numbers = torch.where(is_loop, torch.arange(len(source), device=source.device), -1)
        last_loop = torch.full_like(batch.owners, -1).scatter_reduce(0, target, numbers, "amax")
        own, weights = torch.where(last_loop >= 0, weights[last_loop], own), weights * ~is_loop
        degrees = own.index_add(0, target, weights)
        scale = torch.where(degrees > 0, degrees.rsqrt(), 0)
        own, weights = own * scale * scale, weights * scale[source] * scale[target]
    elif aggregation == "mean":
        weights = weights / own.index_add(0, target, weights).clamp(min=1)[target]
    return own[:, None], weights[:, None]


def _apply(op: Op, x: Tensor, batch: PaddedBatch, own: Tensor, factors: Tensor) -> Any:
    weight: Any = op.weight
    match op.kind:
        case "embed" | "dense":
            columns = (
                weight if x.shape[1] == weight.shape[1] else weight[:, op.first_column : op.first_column + x.shape[1]]
            )
            return functional.linear(x, columns, op.bias)
        case "aggregate":
            start = own * x if op.bias is None else torch.addcmul(op.bias, own, x)
            return start.index_add(0, batch.target, factors * x.index_select(0, batch.source))
        case "edge_aggregate":
            assert batch.edge_attr is not None
            messages = (x.index_select(0, batch.source) + functional.linear(batch.edge_attr, weight, op.bias)).relu()
            return x.index_add(0, batch.target, factors * messages)
        case "batch_norm":
            return _masked_batch_norm(op.detail, x, batch.mask)
        case "layer_norm":
            return op.detail(x)
        case "dropout":
            return functional.dropout(x, op.detail)
        case "pool":
            return _pool(op.detail, x, batch)
        case "spread":
            return functional.pad(x, (0, 0, 0, 1)).index_select(0, batch.owners)
        case "graph_attr":
            return batch.graph_attr
        case "add":
            return x


def _pool(mode: str, x: Tensor, batch: PaddedBatch) -> Tensor:
    empty = x.new_zeros((len(batch.counts) + 1, x.shape[1]))
    if mode == "max":
        return empty.scatter_reduce(0, batch.owners[:, None].expand_as(x), x, "amax", include_self=False)[:-1]
    total = empty.index_add(0, batch.owners, x)[:-1]
    return total / batch.counts.clamp(min=1)[:, None] if mode == "mean" else total


def _masked_batch_norm(norm: Any, x: Tensor, mask: Tensor) -> Tensor:
    count = mask.sum()
    mean = (x * mask).sum(0) / count
    variance = ((x - mean) * mask).square().sum(0) / count
    # As in PyG, a batch of one row falls back on the running statistics.
    is_batch = count > 1
    used_mean, used_variance = (
        torch.where(is_batch, mean, norm.running_mean),
        torch.where(is_batch, variance, norm.running_var),
    )
    with torch.no_grad():
        norm.running_mean.lerp_(mean, is_batch * norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1).clamp(min=1), is_batch * norm.momentum)
        norm.num_batches_tracked += is_batch
    return torch.addcmul(norm.bias, (x - used_mean) * mask, norm.weight * (used_variance + norm.eps).rsqrt())
