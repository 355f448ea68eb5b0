"""The records through which Python hands work to the kernels."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

# A batch is always cut into this many shards, whose gradients are summed in order. So the result
# is the same to the bit on any number of threads, and more threads than this do not help.
SHARDS = 8
ABSENT = -1


class Code(IntEnum):
    EMBED = 0
    EMBED_GRADIENT = 1
    PRODUCT = 2
    PRODUCT_BACK = 3
    WEIGHT_GRADIENT = 4
    BIAS_GRADIENT = 5
    AGGREGATE = 6
    AGGREGATE_BACK = 7
    EDGE_AGGREGATE = 8
    EDGE_AGGREGATE_BACK = 9
    RELU_BACK = 10
    ADD = 11
    DROPOUT = 12
    MOMENTS = 13
    BATCH_NORM = 14
    BATCH_NORM_SUMS = 15
    BATCH_NORM_BACK = 16
    LAYER_NORM = 17
    LAYER_NORM_BACK = 18
    POOL = 19
    SPREAD = 20
    POOL_MAX = 21
    POOL_MAX_BACK = 22
    GRAPH_ATTR = 23
    LOSS = 24
    OUTPUT = 25


class Aggregation(IntEnum):
    NONE = 0
    GCN = 1
    SUM_WITH_SELF = 2
    MEAN = 3
    SUM = 4


# out, a, b and c are places in the workspace: 2 * first column + 1 if the rows are graphs.
# `width` counts the columns of out and `inner` those of a. `flag` is relu, or mean for pools.
INSTRUCTION = np.dtype(
    [
        (name, np.int64)
        for name in ("code", "out", "a", "b", "c", "of_graphs", "width", "inner", "weight", "bias", "flag", "slot")
    ]
    + [("rate", np.float64)]
)

# Addresses of arrays that the caller keeps alive; 0 for an array that is not there.
ADDRESSES = (
    *("node_ptr", "edge_ptr", "edges", "x_slots", "x_values", "edge_slots", "edge_values", "edge_weight", "graph_attr"),
    *("graphs", "shard_ptr", "targets", "target_weights", "step_weights", "rates", "losses", "outputs"),
    *("parameters", "gradients", "first_moments", "second_moments", "running", "statistics", "square_sums"),
    *("phase_ptr", "transposes", "transposed", "workspaces", "counters", "zeros", "yield_thread"),
)
_COUNTS = (
    *("x_columns", "edge_columns", "aggregation", "multilabel", "output_width", "training", "coupled", "seed"),
    *("steps", "phases", "threads", "size", "statistics_size", "transpose_count", "transposed_size"),
    *("workspace_size", "node_width", "most_nodes", "most_edges", "most_graphs", "group_nodes"),
    *("is_sgd", "decoupled", "steps_before"),
)
CONTEXT = np.dtype(
    [(name, np.int64) for name in (*ADDRESSES, *_COUNTS)]
    + [(name, np.float64) for name in ("beta1", "beta2", "epsilon", "weight_decay", "clip")]
)


class Group(NamedTuple):
    """Graphs that go through the network together, with their nodes and edges counted from 0."""

    first: int  # in the context's `graphs`
    graphs: int
    nodes: int
    node_ptr: Any
    node_rows: Any  # each node's row among all encoded nodes
    edge_rows: Any
    own_factors: Any  # what a node takes of itself
    sources: Any
    # Edges by source, in the store's order, and by target.
    out_ptr: Any
    out_nodes: Any
    out_factors: Any
    in_ptr: Any
    in_nodes: Any
    in_factors: Any
    in_edges: Any
    values: Any
