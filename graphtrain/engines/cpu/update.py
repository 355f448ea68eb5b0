"""The optimiser step, fused with the sum of the shards' gradients. Each task takes one stretch."""

from typing import Any

import numpy as np

from graphtrain.engines.cpu.layout import SHARDS
from graphtrain.engines.cpu.simd import TILE, doubles, floats, fma, if_above, kernel, sqrt, store, tile, tile_of

# Moments that decay below this are flushed, since subnormal numbers are slow on some CPUs.
_TINY = 1e-35


@kernel
def sum_gradients(context: Any, part: int) -> None:
    """For clipping, which needs the whole norm first. The sum replaces the first shard's gradient."""
    gradients, length, squares = floats(context.gradients), context.size // SHARDS, 0.0
    for i in range(part * length, (part + 1) * length, TILE):
        total = tile(gradients, i)
        for shard in range(1, SHARDS):
            total = total + tile(gradients, shard * context.size + i)
        store(gradients, i, total)
        for k in range(i, i + TILE):
            squares += np.float64(gradients[k]) * gradients[k]
    doubles(context.square_sums)[part] = squares


@kernel
def update(context: Any, step: int, part: int) -> None:
    """As torch's Adam, AdamW and SGD with momentum."""
    parameters, gradients = floats(context.parameters), floats(context.gradients)
    first, second = floats(context.first_moments), floats(context.second_moments)
    size, lr, count = (context.size, doubles(context.rates)[step], np.float64(context.steps_before + step + 1))
    beta1, beta2, is_sgd = context.beta1, context.beta2, context.is_sgd
    shards, scale = SHARDS, 1.0
    if context.clip > 0:
        squares = 0.0
        for other in range(SHARDS):
            squares += doubles(context.square_sums)[other]
        shards, scale = 1, min(1.0, context.clip / (np.sqrt(squares) + 1e-6))
    shrink = tile_of(1 - lr * context.weight_decay if context.decoupled else 1.0)
    decay = 0.0 if context.decoupled else context.weight_decay
    pace = lr if is_sgd else lr / (1 - beta1**count)
    correction, epsilon = tile_of(1 / np.sqrt(1 - beta2**count)), tile_of(context.epsilon)
    zero, tiny = tile_of(0), tile_of(_TINY)
    for i in range(part * (size // SHARDS), (part + 1) * (size // SHARDS), TILE):
        gradient, value, moment = tile(gradients, i), tile(parameters, i), tile(first, i)
        for shard in range(1, shards):
            gradient = gradient + tile(gradients, shard * size + i)
        gradient = fma(decay, value, gradient * tile_of(scale))
        if is_sgd:
            direction = moment = fma(beta1, moment, gradient)
        else:
            moment = fma(1 - beta1, gradient - moment, moment)
            square = fma(beta2, tile(second, i), tile_of(1 - beta2) * gradient * gradient)
            store(second, i, if_above(tiny, square, zero, square))
            direction = moment / (sqrt(square) * correction + epsilon)
        store(first, i, if_above(tiny, if_above(moment, zero, moment, zero - moment), zero, moment))
        store(parameters, i, fma(-pace, direction, value * shrink))
