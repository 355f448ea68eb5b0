"""Batch norm and layer norm, forward and backward.

Batch norm needs sums over the whole batch. Each shard writes its part into its own row of the
statistics, and after a barrier every shard combines all the parts in the same order.
"""

import numpy as np

from graphtrain.engines.cpu.layout import SHARDS
from graphtrain.engines.cpu.primitives import Pointer, padded
from graphtrain.engines.cpu.simd import TILE, at, fma, if_above, kernel, sqrt, store, tile, tile_of

EPSILON, MOMENTUM = 1e-5, 0.1  # torch's defaults, which the network uses
# The fields of one norm's statistics, each a padded row long.
_COUNT, _MEAN, _SQUARES, _BATCH_MEAN, _BATCH_SCALE, _DY_SUM, _DY_X_SUM, STATISTICS = range(8)


@kernel
def moments(own: Pointer, a: Pointer, rows: int, stride: int) -> None:
    own[_COUNT] = rows
    for column in range(0, stride, TILE):
        total = squares = tile_of(0)
        for row in range(rows):
            total = total + tile(a, row * stride + column)
        mean = total / tile_of(max(rows, 1))
        for row in range(rows):
            gap = tile(a, row * stride + column) - mean
            squares = squares + gap * gap
        store(own, _MEAN * stride + column, mean)
        store(own, _SQUARES * stride + column, squares)


@kernel
def _batch_rows(parts: Pointer, part_step: int) -> float:
    count = 0.0
    for shard in range(SHARDS):
        count += parts[shard * part_step + _COUNT]
    return count


@kernel
def batch_norm(
    out: Pointer, a: Pointer, rows: int, stride: int, gain: Pointer, bias: Pointer, floor: float,
    running: Pointer, parts: Pointer, part_step: int, shard: int, training: int,
) -> None:  # fmt: skip
    count, least, own = (
        _batch_rows(parts, part_step) if training else 0.0,
        tile_of(floor),
        at(parts, shard * part_step),
    )
    for column in range(0, stride, TILE):
        # As in PyG, a batch of one row falls back on the running statistics.
        if count > 1:
            mean = squares = tile_of(0)
            for other in range(SHARDS):
                part = at(parts, other * part_step)
                mean = fma(part[_COUNT] / count, tile(part, _MEAN * stride + column), mean)
            for other in range(SHARDS):
                part = at(parts, other * part_step)
                gap = tile(part, _MEAN * stride + column) - mean
                squares = fma(part[_COUNT], gap * gap, squares + tile(part, _SQUARES * stride + column))
            variance = squares / tile_of(count)
            if shard == 0:
                old_mean, old_variance = tile(running, column), tile(running, stride + column)
                store(running, column, fma(MOMENTUM, mean - old_mean, old_mean))
                store(
                    running, stride + column, fma(MOMENTUM, squares / tile_of(count - 1) - old_variance, old_variance)
                )
        else:
            mean, variance = tile(running, column), tile(running, stride + column)
        scale = tile_of(1) / sqrt(variance + tile_of(EPSILON))
        if training:
            store(own, _BATCH_MEAN * stride + column, mean)
            store(own, _BATCH_SCALE * stride + column, scale)
        factor, shift = scale * tile(gain, column), tile(bias, column)
        for row in range(rows):
            y = (tile(a, row * stride + column) - mean) * factor + shift
            store(out, row * stride + column, if_above(least, y, least, y))


@kernel
def batch_norm_sums(
    own: Pointer, dy: Pointer, a: Pointer, rows: int, stride: int, gain_gradient: Pointer, bias_gradient: Pointer
) -> None:
    for column in range(0, stride, TILE):
        mean = tile(own, _BATCH_MEAN * stride + column)
        plain = weighted = tile_of(0)
        for row in range(rows):
            change = tile(dy, row * stride + column)
            plain, weighted = (plain + change, weighted + change * (tile(a, row * stride + column) - mean))
        weighted = weighted * tile(own, _BATCH_SCALE * stride + column)
        store(own, _DY_SUM * stride + column, plain)
        store(own, _DY_X_SUM * stride + column, weighted)
        store(bias_gradient, column, plain)
        store(gain_gradient, column, weighted)


@kernel
def batch_norm_back(
    out: Pointer,
    dy: Pointer,
    a: Pointer,
    rows: int,
    stride: int,
    gain: Pointer,
    parts: Pointer,
    part_step: int,
    shard: int,
) -> None:
    count, own = _batch_rows(parts, part_step), at(parts, shard * part_step)
    share = 1 / count if count > 1 else 0.0
    for column in range(0, stride, TILE):
        plain = weighted = tile_of(0)
        for other in range(SHARDS):
            plain = fma(share, tile(parts, other * part_step + _DY_SUM * stride + column), plain)
            weighted = fma(share, tile(parts, other * part_step + _DY_X_SUM * stride + column), weighted)
        mean, scale = (tile(own, _BATCH_MEAN * stride + column), tile(own, _BATCH_SCALE * stride + column))
        factor, slope = scale * tile(gain, column), scale * weighted
        for row in range(rows):
            place = row * stride + column
            store(out, place, factor * (tile(dy, place) - plain - slope * (tile(a, place) - mean)))


@kernel
def _row_moments(row: Pointer, width: int) -> tuple[np.float32, np.float32]:
    """The mean, and one over the deviation."""
    total = squares = np.float32(0)
    for k in range(width):
        total += row[k]
    mean = total / np.float32(width)
    for k in range(width):
        squares += (row[k] - mean) * (row[k] - mean)
    return mean, np.float32(1 / np.sqrt(squares / width + EPSILON))


@kernel
def layer_norm(out: Pointer, a: Pointer, rows: int, width: int, gain: Pointer, bias: Pointer, floor: float) -> None:
    stride, least = padded(width), tile_of(floor)
    for row in range(rows):
        mean, scale = _row_moments(at(a, row * stride), width)
        for column in range(0, stride, TILE):
            y = fma(scale, (tile(a, row * stride + column) - tile_of(mean)) * tile(gain, column), tile(bias, column))
            store(out, row * stride + column, if_above(least, y, least, y))


@kernel
def layer_norm_back(
    out: Pointer, dy: Pointer, a: Pointer, rows: int, width: int, gain: Pointer, gain_gradient: Pointer
) -> None:
    stride = padded(width)
    for row in range(rows):
        x, change, result = at(a, row * stride), at(dy, row * stride), at(out, row * stride)
        mean, scale = _row_moments(x, width)
        plain = weighted = np.float32(0)
        for k in range(width):
            normed = (x[k] - mean) * scale
            gain_gradient[k] += change[k] * normed
            plain += change[k] * gain[k]
            weighted += change[k] * gain[k] * normed
        plain, weighted = plain / np.float32(width), weighted / np.float32(width)
        for k in range(stride):
            result[k] = (
                scale * (change[k] * gain[k] - plain - (x[k] - mean) * scale * weighted) if k < width else np.float32(0)
            )
