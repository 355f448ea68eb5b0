"""Laying out a few graphs in a workspace: their rows, and their edges with the layer's factors."""

from typing import Any

import numpy as np

from graphtrain.engines.cpu.layout import SHARDS, Aggregation, Group
from graphtrain.engines.cpu.simd import floats, ints, kernel, longs, prefetch

# Of a longer stretch, the processor fetches the rest by itself.
_BYTES_AHEAD = 512


def structure_bytes(nodes: int, edges: int, graphs: int) -> int:
    """What `view` lays out before the values, with room to align them."""
    return 8 * (graphs + 1 + nodes + edges) + 4 * (3 * nodes + 4 + 6 * edges) + 64


@kernel
def view(context: Any, address: int, first: int, stop: int) -> Group:
    """The group of the graphs `first` to `stop`, in the workspace at `address`."""
    node_ptr, graphs, count = longs(context.node_ptr), longs(context.graphs), 0
    for i in range(first, stop):
        count += node_ptr[graphs[i] + 1] - node_ptr[graphs[i]]
    nodes, edges = 4 * context.most_nodes, 4 * context.most_edges
    node_rows = address + 8 * (context.most_graphs + 1)
    edge_rows = node_rows + 2 * nodes
    by_node = edge_rows + 2 * edges
    by_edge = by_node + 3 * nodes + 16
    return Group(
        first=first,
        graphs=stop - first,
        nodes=count,
        node_ptr=longs(address),
        node_rows=longs(node_rows),
        edge_rows=longs(edge_rows),
        own_factors=floats(by_node),
        sources=ints(by_edge + 5 * edges),
        out_ptr=ints(by_node + nodes),
        out_nodes=ints(by_edge),
        out_factors=floats(by_edge + edges),
        in_ptr=ints(by_node + 2 * nodes + 8),
        in_nodes=ints(by_edge + 2 * edges),
        in_factors=floats(by_edge + 3 * edges),
        in_edges=ints(by_edge + 4 * edges),
        values=floats((by_edge + 6 * edges + 63) // 64 * 64),
    )


@kernel
def _fetch(address: int, ptr: Any, graph: int, row_bytes: int) -> None:
    start = address + ptr[graph] * row_bytes
    stop = min(address + ptr[graph + 1] * row_bytes, start + _BYTES_AHEAD) if address else 0
    for line in range(start // 64 * 64, stop, 64):
        prefetch(line)


@kernel
def fetch_ahead(context: Any, task: int) -> None:
    """Shuffled graphs of a large set are in no cache: ask for the next step's, and for the offsets of the one after."""
    node_ptr, edge_ptr, graphs = (longs(context.node_ptr), longs(context.edge_ptr), longs(context.graphs))
    shard_ptr, last = longs(context.shard_ptr), context.steps * SHARDS
    for i in range(shard_ptr[min(task + 2 * SHARDS, last)], shard_ptr[min(task + 2 * SHARDS + 1, last)]):
        for address in (context.node_ptr, context.edge_ptr):
            prefetch(address + 8 * graphs[i])
    for i in range(shard_ptr[min(task + SHARDS, last)], shard_ptr[min(task + SHARDS + 1, last)]):
        _fetch(context.edges, edge_ptr, graphs[i], 8)
        _fetch(context.edge_weight, edge_ptr, graphs[i], 4)
        _fetch(context.x_slots, node_ptr, graphs[i], 4 * context.x_columns)
        _fetch(context.x_values, node_ptr, graphs[i], 4 * context.x_columns)


@kernel
def fill(context: Any, group: Group) -> None:
    """Relies on each graph's edges being sorted by source, as cleaning leaves them."""
    node_ptr, edge_ptr, graphs = (longs(context.node_ptr), longs(context.edge_ptr), longs(context.graphs))
    pairs, weights, mode = ints(context.edges), floats(context.edge_weight), context.aggregation
    sources, targets, factors, own = (group.sources, group.out_nodes, group.out_factors, group.own_factors)
    out_ptr, in_ptr = group.out_ptr, group.in_ptr
    is_gcn, is_weighted = mode == Aggregation.GCN.value, context.edge_weight != 0
    # The values are free until the network runs.
    degrees = group.values

    nodes = edges = 0
    for i in range(group.graphs):
        graph = graphs[group.first + i]
        group.node_ptr[i] = nodes
        for row in range(edge_ptr[graph], edge_ptr[graph + 1] if mode != Aggregation.NONE.value else 0):
            sources[edges], targets[edges] = nodes + pairs[2 * row], nodes + pairs[2 * row + 1]
            factors[edges] = weights[row] if is_weighted else np.float32(1)
            group.edge_rows[edges] = row
            edges += 1
        for row in range(node_ptr[graph], node_ptr[graph + 1]):
            group.node_rows[nodes] = row
            nodes += 1
    group.node_ptr[group.graphs] = nodes

    for node in range(nodes + 1):
        out_ptr[node] = in_ptr[node] = 0
    for node in range(nodes):
        own[node], degrees[node] = is_gcn or mode == Aggregation.SUM_WITH_SELF.value, 0
    for edge in range(edges):
        source, target = sources[edge], targets[edge]
        out_ptr[source + 1] += 1
        in_ptr[target] += 1
        if is_gcn and source == target:
            # As in PyG: a self-loop replaces the one that GCN adds.
            own[source], factors[edge] = factors[edge], 0
        degrees[target] += factors[edge]
    for node in range(nodes):
        out_ptr[node + 1] += out_ptr[node]
        in_ptr[node + 1] += in_ptr[node]

    if is_gcn:
        for node in range(nodes):
            degree = degrees[node] + own[node]
            degrees[node] = np.float32(1) / np.sqrt(degree) if degree > 0 else np.float32(0)
            own[node] *= degrees[node] * degrees[node]
    # Backwards, so that each node's end in in_ptr counts down to its start.
    for edge in range(edges - 1, -1, -1):
        source, target = sources[edge], targets[edge]
        if is_gcn:
            factors[edge] *= degrees[source] * degrees[target]
        elif mode == Aggregation.MEAN.value:
            factors[edge] /= degrees[target]
        place = in_ptr[target] = in_ptr[target] - 1
        group.in_nodes[place], group.in_factors[place], group.in_edges[place] = (source, factors[edge], edge)
