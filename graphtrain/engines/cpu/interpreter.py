"""The compiled entry points. One interpreter serves every model, so it is compiled only once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from graphtrain.engines.cpu import norms, primitives
from graphtrain.engines.cpu.groups import fetch_ahead, fill, view
from graphtrain.engines.cpu.layout import ABSENT, SHARDS, Code, Group
from graphtrain.engines.cpu.primitives import padded
from graphtrain.engines.cpu.simd import (
    TILE,
    advance_from,
    at,
    atomic_increment,
    atomic_load,
    call_address,
    doubles,
    floats,
    ints,
    kernel,
    longs,
    store,
    tile_of,
)
from graphtrain.engines.cpu.update import sum_gradients, update
from graphtrain.files import source_digest

# Counters that threads fight over lie a cache line apart, in units of int64.
LINE = 16
_SPINS = 2_000
# Rows of a weight's gradient at a time, so that a large graph's stay in the cache.
_GRADIENT_ROWS = 192


def _entry(function: Callable[..., Any]) -> Any:
    # Numba's cache watches this file alone, so the name carries a hash of all the kernels.
    function.__qualname__ += "_" + source_digest(Path(__file__).parent)[:12]
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:
        # No folder can be written: compile in each process.
        return numba.njit(function, nogil=True, error_model="numpy")


@kernel
def _place(context: Any, group: Group, place: int) -> Any:
    if place == ABSENT:
        return floats(context.zeros)
    if place & 1:
        return at(group.values, context.node_width * group.nodes + (place >> 1) * group.graphs)
    return at(group.values, (place >> 1) * group.nodes)


@kernel
def _execute(context: Any, op: Any, group: Group, step: int, shard: int, transposed: Any) -> None:
    code, width, inner, flag = op.code, op.width, op.inner, op.flag
    out, a = _place(context, group, op.out), _place(context, group, op.a)
    b, c = _place(context, group, op.b), _place(context, group, op.c)
    rows, stride = group.graphs if op.of_graphs else group.nodes, padded(width)
    b_step, floor = 0 if op.b == ABSENT else stride, 0.0 if flag else -np.inf
    zeros, parameters, gradients = (
        floats(context.zeros),
        floats(context.parameters),
        at(floats(context.gradients), shard * context.size),
    )
    weight, bias = (at(parameters, op.weight), zeros if op.bias == ABSENT else at(parameters, op.bias))
    weight_gradient, bias_gradient = at(gradients, op.weight), at(gradients, op.bias)
    x_slots, x_values = ints(context.x_slots), floats(context.x_values)
    edge_slots, edge_values = ints(context.edge_slots), floats(context.edge_values)
    parts, part_step = (at(floats(context.statistics), op.slot * norms.STATISTICS), context.statistics_size)
    # Numba would compile a kernel again for a literal.
    one = np.int64(stride > 0)

    if code == Code.PRODUCT.value or code == Code.PRODUCT_BACK.value:
        right = weight if code == Code.PRODUCT.value else at(transposed, op.slot)
        primitives.product(out, rows, width, a, padded(inner), one, right, inner, bias, b, b_step, floor)
    elif code == Code.WEIGHT_GRADIENT.value:
        for start in range(0, rows, _GRADIENT_ROWS):
            left, right, terms = (
                at(a, start * padded(inner)),
                at(b, start * stride),
                min(_GRADIENT_ROWS, rows - start),
            )
            primitives.product(
                weight_gradient,
                inner,
                width,
                left,
                one,
                padded(inner),
                right,
                terms,
                zeros,
                weight_gradient,
                stride,
                floor,
            )
    elif code == Code.AGGREGATE.value:
        primitives.aggregate(
            out, a, rows, stride, group.own_factors, group.in_ptr, group.in_nodes, group.in_factors, bias, b_step, floor
        )
    elif code == Code.AGGREGATE_BACK.value:
        primitives.aggregate(
            out, a, rows, stride, group.own_factors, group.out_ptr, group.out_nodes, group.out_factors, b, b_step, floor
        )
    elif code == Code.EMBED.value:
        primitives.embed(out, stride, group, x_slots, x_values, context.x_columns, weight, bias, floor)
    elif code == Code.EMBED_GRADIENT.value:
        primitives.embed_gradient(weight_gradient, stride, group, x_slots, x_values, context.x_columns, a)
    elif code == Code.BIAS_GRADIENT.value:
        primitives.add_rows(bias_gradient, a, rows, stride)
    elif code == Code.EDGE_AGGREGATE.value:
        primitives.edge_aggregate(out, a, stride, group, edge_slots, edge_values, context.edge_columns, weight, bias)
    elif code == Code.EDGE_AGGREGATE_BACK.value:
        primitives.edge_aggregate_back(
            out,
            a,
            b,
            stride,
            group,
            edge_slots,
            edge_values,
            context.edge_columns,
            weight,
            bias,
            weight_gradient,
            bias_gradient,
        )
    elif code == Code.RELU_BACK.value:
        primitives.relu_back(out, a, b, rows * stride)
    elif code == Code.ADD.value:
        primitives.add(out, a, b, rows * stride)
    elif code == Code.DROPOUT.value:
        primitives.dropout(out, a, stride, group, op.of_graphs, longs(context.graphs), context.seed + op.slot, op.rate)
    elif code == Code.MOMENTS.value:
        norms.moments(at(parts, shard * part_step), a, rows, stride)
    elif code == Code.BATCH_NORM.value:
        running = at(floats(context.running), 2 * op.slot)
        norms.batch_norm(out, a, rows, stride, weight, bias, floor, running, parts, part_step, shard, context.training)
    elif code == Code.BATCH_NORM_SUMS.value:
        norms.batch_norm_sums(at(parts, shard * part_step), a, b, rows, stride, weight_gradient, bias_gradient)
    elif code == Code.BATCH_NORM_BACK.value:
        norms.batch_norm_back(out, a, b, rows, stride, weight, parts, part_step, shard)
    elif code == Code.LAYER_NORM.value:
        norms.layer_norm(out, a, rows, width, weight, bias, floor)
    elif code == Code.LAYER_NORM_BACK.value:
        norms.layer_norm_back(out, a, b, rows, width, weight, weight_gradient)
    elif code == Code.POOL.value:
        primitives.pool(out, a, stride, group, flag)
    elif code == Code.SPREAD.value:
        primitives.spread(out, a, stride, group, flag, b, b_step)
    elif code == Code.POOL_MAX.value:
        primitives.pool_max(out, a, stride, group)
    elif code == Code.POOL_MAX_BACK.value:
        primitives.pool_max_back(out, a, b, c, stride, group)
    elif code == Code.LOSS.value:
        first = group.first * (width if context.multilabel else 1)
        targets, weights = (at(longs(context.targets), first), at(floats(context.target_weights), first))
        scale = 1 / doubles(context.step_weights)[step]
        doubles(context.losses)[step * SHARDS + shard] += primitives.loss(
            out, a, rows, width, context.multilabel, targets, weights, scale
        )
    elif code == Code.GRAPH_ATTR.value:
        for i in range(rows):
            source = at(floats(context.graph_attr), longs(context.graphs)[group.first + i] * width)
            for k in range(stride):
                out[i * stride + k] = source[k] if k < width else np.float32(0)
    elif code == Code.OUTPUT.value:
        for i in range(rows):
            for k in range(width):
                floats(context.outputs)[(group.first + i) * context.output_width + op.slot + k] = a[i * stride + k]


@kernel
def _transpose(context: Any, transposed: Any) -> None:
    """Each thread keeps its own transposed weights, which saves passing them between cores."""
    for i in range(context.transpose_count):
        entry = at(longs(context.transposes), 4 * i)
        source, target = at(floats(context.parameters), entry[0]), at(transposed, entry[1])
        rows, columns, source_stride, target_stride = (entry[2], entry[3], padded(entry[3]), padded(entry[2]))
        for start in range(0, rows, TILE):
            for column in range(columns):
                for row in range(start, min(start + TILE, rows)):
                    target[column * target_stride + row] = source[row * source_stride + column]


@_entry
def work(contexts: np.ndarray, program: np.ndarray, thread: int) -> None:
    """Run on each thread. A phase has SHARDS tasks: a thread takes its own, then any that are left.

    No task belongs to a thread, so one that the system holds up delays only the task it is on.
    """
    context = contexts[0]
    counters, shard_ptr, phase_ptr = (longs(context.counters), longs(context.shard_ptr), longs(context.phase_ptr))
    node_ptr, graphs = longs(context.node_ptr), longs(context.graphs)
    transposed = at(floats(context.transposed), thread * context.transposed_size)
    phases = context.phases + context.training + (context.clip > 0)
    own = (SHARDS - thread + context.threads - 1) // context.threads
    transposed_step = -1
    for turn in range(context.steps * phases):
        step, phase = turn // phases, turn % phases
        for attempt in range(own + SHARDS):
            shard = thread + attempt * context.threads if attempt < own else own + SHARDS - 1 - attempt
            claim = at(counters, (shard + 1) * LINE)
            if atomic_load(claim) != turn or not advance_from(claim, turn):
                continue
            if phase < context.phases:
                if transposed_step != step:
                    _transpose(context, transposed)
                    transposed_step = step
                for i in range(0, context.size if context.training and phase == 0 else 0, TILE):
                    store(floats(context.gradients), shard * context.size + i, tile_of(0))
                # With batch norm a shard's values outlive a phase. Without, its graphs go through
                # the whole network a few at a time, while they are in the cache.
                workspace = context.workspaces + (shard if context.coupled else thread) * context.workspace_size
                first, end = shard_ptr[step * SHARDS + shard], shard_ptr[step * SHARDS + shard + 1]
                if phase == 0 and context.training:
                    fetch_ahead(context, step * SHARDS + shard)
                while True:
                    stop, nodes = first, 0
                    while stop < end:
                        nodes += node_ptr[graphs[stop] + 1] - node_ptr[graphs[stop]]
                        if nodes > context.group_nodes and stop > first:
                            break
                        stop += 1
                    group = view(context, workspace, first, stop)
                    if phase == 0:
                        fill(context, group)
                    for i in range(phase_ptr[phase], phase_ptr[phase + 1]):
                        _execute(context, program[i], group, step, shard, transposed)
                    first = stop
                    if first == end:
                        break
            elif phase < phases - 1:
                sum_gradients(context, shard)
            else:
                update(context, step, shard)
            atomic_increment(counters)
        spins = 0
        # Scoring has no step that depends on another.
        while context.training and atomic_load(counters) < (turn + 1) * SHARDS:
            spins += 1
            if spins > _SPINS:
                call_address(context.yield_thread)


@_entry
def deal(costs: np.ndarray, steps: np.ndarray, tasks: np.ndarray, loads: np.ndarray) -> None:
    """Give each graph, which come by step and then dearest first, to its step's lightest shard."""
    for i in range(len(costs)):
        first = lightest = steps[i] * SHARDS
        for task in range(first, first + SHARDS):
            if loads[task] < loads[lightest]:
                lightest = task
        tasks[i] = lightest
        loads[lightest] += costs[i]
