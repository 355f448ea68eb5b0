"""The primitives, forward and backward. Rows are padded with zeros to a multiple of SPAN.

An optional input comes with a step: with a step of 0 and a pointer to zeros, it is absent.
"""

from typing import Any

import numpy as np

from graphtrain.engines.cpu.layout import Group
from graphtrain.engines.cpu.simd import SPAN, TILE, at, fma, if_above, kernel, span, span_of, store, tile, tile_of

Pointer = Any
# Rows of a product at a time: with a tile each, they fill twelve of AVX2's sixteen registers.
_ROWS = 6


@kernel
def padded(width: int) -> int:
    return (width + SPAN - 1) // SPAN * SPAN


@kernel
def product(
    out: Pointer, rows: int, width: int, a: Pointer, row_step: int, term_step: int, b: Pointer, terms: int,
    bias: Pointer, addend: Pointer, addend_step: int, floor: float,
) -> None:  # fmt: skip
    """out = max(a @ b + bias + addend, floor), where a[i, k] lies at i * row_step + k * term_step."""
    stride, least = padded(width), tile_of(floor)
    for column in range(0, stride, TILE):
        shift = tile(bias, column)
        # Padding columns need no products.
        depth = terms if column < width else 0
        for i0 in range(0, rows, _ROWS):
            # Past the last row, the last row is computed again and stored again.
            last = rows - 1
            i1, i2, i3, i4, i5 = (
                min(i0 + 1, last),
                min(i0 + 2, last),
                min(i0 + 3, last),
                min(i0 + 4, last),
                min(i0 + 5, last),
            )
            c0, c1 = (tile(addend, i0 * addend_step + column), tile(addend, i1 * addend_step + column))
            c2, c3 = (tile(addend, i2 * addend_step + column), tile(addend, i3 * addend_step + column))
            c4, c5 = (tile(addend, i4 * addend_step + column), tile(addend, i5 * addend_step + column))
            a0, a1, a2 = at(a, i0 * row_step), at(a, i1 * row_step), at(a, i2 * row_step)
            a3, a4, a5 = at(a, i3 * row_step), at(a, i4 * row_step), at(a, i5 * row_step)
            for k in range(depth):
                right, term = tile(b, k * stride + column), k * term_step
                c0, c1, c2 = (fma(a0[term], right, c0), fma(a1[term], right, c1), fma(a2[term], right, c2))
                c3, c4, c5 = (fma(a3[term], right, c3), fma(a4[term], right, c4), fma(a5[term], right, c5))
            c0, c1, c2, c3, c4, c5 = (c0 + shift, c1 + shift, c2 + shift, c3 + shift, c4 + shift, c5 + shift)
            store(out, i0 * stride + column, if_above(least, c0, least, c0))
            store(out, i1 * stride + column, if_above(least, c1, least, c1))
            store(out, i2 * stride + column, if_above(least, c2, least, c2))
            store(out, i3 * stride + column, if_above(least, c3, least, c3))
            store(out, i4 * stride + column, if_above(least, c4, least, c4))
            store(out, i5 * stride + column, if_above(least, c5, least, c5))


@kernel
def embed(
    out: Pointer,
    stride: int,
    group: Group,
    slots: Pointer,
    values: Pointer,
    columns: int,
    weight: Pointer,
    bias: Pointer,
    floor: float,
) -> None:
    """A product whose left factor is sparse: each entry picks a row of the weight."""
    least = span_of(floor)
    for node in range(group.nodes):
        row = group.node_rows[node] * columns
        for column in range(0, stride, SPAN):
            total = span(bias, column)
            for entry in range(row, row + columns):
                total = fma(values[entry], span(weight, slots[entry] * stride + column), total)
            store(out, node * stride + column, if_above(least, total, least, total))


@kernel
def embed_gradient(
    gradient: Pointer, stride: int, group: Group, slots: Pointer, values: Pointer, columns: int, dy: Pointer
) -> None:
    for node in range(group.nodes):
        row = group.node_rows[node] * columns
        for column in range(0, stride, SPAN):
            change = span(dy, node * stride + column)
            for entry in range(row, row + columns):
                place = slots[entry] * stride + column
                store(gradient, place, fma(values[entry], change, span(gradient, place)))


@kernel
def add_rows(total: Pointer, a: Pointer, rows: int, stride: int) -> None:
    for column in range(0, stride, SPAN):
        running = span(total, column)
        for row in range(rows):
            running = running + span(a, row * stride + column)
        store(total, column, running)


@kernel
def aggregate(
    out: Pointer, a: Pointer, nodes: int, stride: int, own: Pointer, ptr: Pointer, neighbours: Pointer,
    factors: Pointer, addend: Pointer, addend_step: int, floor: float,
) -> None:  # fmt: skip
    """Forward with the edges by target, backward with the edges by source."""
    least = span_of(floor)
    for column in range(0, stride, SPAN):
        source = at(a, column)
        for node in range(nodes):
            total = fma(own[node], span(source, node * stride), span(addend, node * addend_step + column))
            for edge in range(ptr[node], ptr[node + 1]):
                total = fma(factors[edge], span(source, neighbours[edge] * stride), total)
            store(out, node * stride + column, if_above(least, total, least, total))


@kernel
def edge_aggregate(
    out: Pointer,
    a: Pointer,
    stride: int,
    group: Group,
    slots: Pointer,
    values: Pointer,
    columns: int,
    weight: Pointer,
    bias: Pointer,
) -> None:
    """GINE: each node plus the sum of relu(neighbour + embedded edge)."""
    zero = span_of(0)
    for column in range(0, stride, SPAN):
        for node in range(group.nodes):
            total = span(a, node * stride + column)
            for edge in range(group.in_ptr[node], group.in_ptr[node + 1]):
                message = span(a, group.in_nodes[edge] * stride + column) + span(bias, column)
                row = group.edge_rows[group.in_edges[edge]] * columns
                for entry in range(row, row + columns):
                    message = fma(values[entry], span(weight, slots[entry] * stride + column), message)
                total = total + if_above(zero, message, zero, message)
            store(out, node * stride + column, total)


@kernel
def edge_aggregate_back(
    out: Pointer, dy: Pointer, a: Pointer, stride: int, group: Group, slots: Pointer, values: Pointer, columns: int,
    weight: Pointer, bias: Pointer, weight_gradient: Pointer, bias_gradient: Pointer,
) -> None:  # fmt: skip
    zero = span_of(0)
    for column in range(0, stride, SPAN):
        for node in range(group.nodes):
            total = zero
            for edge in range(group.out_ptr[node], group.out_ptr[node + 1]):
                # Computing the message again is cheaper than keeping one for each edge.
                message, row = (span(a, node * stride + column) + span(bias, column), group.edge_rows[edge] * columns)
                for entry in range(row, row + columns):
                    message = fma(values[entry], span(weight, slots[entry] * stride + column), message)
                change = if_above(message, zero, span(dy, group.out_nodes[edge] * stride + column), zero)
                for entry in range(row, row + columns):
                    place = slots[entry] * stride + column
                    store(weight_gradient, place, fma(values[entry], change, span(weight_gradient, place)))
                total = total + change
            store(bias_gradient, column, span(bias_gradient, column) + total)
            store(out, node * stride + column, span(dy, node * stride + column) + total)


@kernel
def relu_back(out: Pointer, dy: Pointer, y: Pointer, size: int) -> None:
    zero = tile_of(0)
    for i in range(0, size, TILE):
        store(out, i, if_above(tile(y, i), zero, tile(dy, i), zero))


@kernel
def add(out: Pointer, a: Pointer, b: Pointer, size: int) -> None:
    for i in range(0, size, TILE):
        store(out, i, tile(a, i) + tile(b, i))


@kernel
def scramble(value: Any) -> Any:
    """MurmurHash3's 32-bit finaliser."""
    value = np.uint32((value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    value = np.uint32((value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ (value >> np.uint32(16)))


@kernel
def dropout(
    out: Pointer, a: Pointer, stride: int, group: Group, of_graphs: int, ids: Pointer, seed: int, rate: float
) -> None:
    """The mask is a hash of the seed, the graph and the place: the same backward, and on any thread."""
    threshold, scale = np.uint32(rate * 2.0**32), np.float32(1 / (1 - rate))
    for i in range(group.graphs):
        key = scramble(np.uint32(scramble(np.uint32(seed)) + np.uint32(ids[group.first + i])))
        start = (i if of_graphs else group.node_ptr[i]) * stride
        stop = (i + 1 if of_graphs else group.node_ptr[i + 1]) * stride
        source, target = at(a, start), at(out, start)
        for place in range(stop - start):
            draw = scramble(np.uint32(np.uint32(np.uint32(place) * np.uint32(0x9E3779B1)) ^ key))
            target[place] = source[place] * (scale if draw >= threshold else np.float32(0))


@kernel
def pool(out: Pointer, a: Pointer, stride: int, group: Group, mean: int) -> None:
    for i in range(group.graphs):
        start, stop = group.node_ptr[i], group.node_ptr[i + 1]
        for column in range(0, stride, SPAN):
            total = span_of(0)
            for node in range(start, stop):
                total = total + span(a, node * stride + column)
            store(out, i * stride + column, total * span_of(1 / (stop - start) if mean else 1.0))


@kernel
def spread(out: Pointer, a: Pointer, stride: int, group: Group, mean: int, addend: Pointer, addend_step: int) -> None:
    """Each graph's row to each of its nodes: the transpose of `pool`."""
    for i in range(group.graphs):
        start, stop = group.node_ptr[i], group.node_ptr[i + 1]
        for column in range(0, stride, SPAN):
            share = span(a, i * stride + column) * span_of(1 / (stop - start) if mean else 1.0)
            for node in range(start, stop):
                store(out, node * stride + column, share + span(addend, node * addend_step + column))


@kernel
def pool_max(out: Pointer, a: Pointer, stride: int, group: Group) -> None:
    for i in range(group.graphs):
        for column in range(0, stride, TILE):
            best = tile(a, group.node_ptr[i] * stride + column)
            for node in range(group.node_ptr[i] + 1, group.node_ptr[i + 1]):
                value = tile(a, node * stride + column)
                best = if_above(best, value, best, value)
            store(out, i * stride + column, best)


@kernel
def pool_max_back(out: Pointer, dy: Pointer, a: Pointer, y: Pointer, stride: int, group: Group) -> None:
    """Nodes that tie share the gradient, as in torch."""
    zero, one = tile_of(0), tile_of(1)
    for i in range(group.graphs):
        for column in range(0, stride, TILE):
            best, ties = tile(y, i * stride + column), zero
            for node in range(group.node_ptr[i], group.node_ptr[i + 1]):
                ties = ties + if_above(best, tile(a, node * stride + column), zero, one)
            share = tile(dy, i * stride + column) / ties
            for node in range(group.node_ptr[i], group.node_ptr[i + 1]):
                store(out, node * stride + column, if_above(best, tile(a, node * stride + column), zero, share))


@kernel
def loss(
    out: Pointer,
    logits: Pointer,
    graphs: int,
    width: int,
    multilabel: int,
    targets: Pointer,
    weights: Pointer,
    scale: float,
) -> float:
    """The weighted sum of the losses; `out` gets `scale` times its gradient."""
    stride, total = padded(width), 0.0
    for i in range(graphs):
        row, gradient = at(logits, i * stride), at(out, i * stride)
        for k in range(width, stride):
            gradient[k] = 0
        if multilabel:
            for k in range(width):
                z, target, weight = (np.float64(row[k]), targets[i * width + k] == 1, weights[i * width + k])
                total += weight * (max(z, 0.0) - z * target + np.log1p(np.exp(-abs(z))))
                gradient[k] = _normal(weight * scale * (1 / (1 + np.exp(-z)) - target))
        else:
            top, mass = np.float64(row[0]), 0.0
            for k in range(width):
                top = max(top, np.float64(row[k]))
            for k in range(width):
                mass += np.exp(row[k] - top)
            total += weights[i] * (np.log(mass) + top - row[targets[i]])
            for k in range(width):
                gradient[k] = _normal(weights[i] * scale * (np.exp(row[k] - top) / mass - (k == targets[i])))
    return total


@kernel
def _normal(value: float) -> float:
    """Subnormal numbers are many times slower on some CPUs, and too small to matter."""
    return 0.0 if abs(value) < 1e-25 else value
