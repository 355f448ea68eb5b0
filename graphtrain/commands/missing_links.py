"""The likeliest missing links of each graph. Every pair that no edge joins is scored, a block at a time."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import torch

from graphtrain.data.batching import GraphDataset, in_batches
from graphtrain.data.graphs import owners
from graphtrain.engines.base import Engine
from graphtrain.models.links import LinkNetwork

_PAIRS_AT_ONCE = 20_000
_SCHEMA = pl.Schema({"graph": pl.Int64, "source": pl.Int64, "target": pl.Int64, "p_link": pl.Float64})


def missing_links(models: Sequence[tuple[Engine, GraphDataset]], top_k: int, batch_size: int) -> pl.DataFrame:
    """By graph, the best first, with the models' mean probability. Nodes are counted over the whole chunk."""
    batches = in_batches(np.arange(len(models[0][1])), batch_size) if models else []
    return pl.concat([pl.DataFrame(schema=_SCHEMA), *(_of_batch(models, indices, top_k) for indices in batches)])


@torch.no_grad()
def _of_batch(models: Sequence[tuple[Engine, GraphDataset]], indices: np.ndarray, top_k: int) -> pl.DataFrame:
    data = models[0][1]
    graphs, links = data.graphs.take(data.rows[indices]), data.features.links
    assert links is not None
    adjacency, graph_of = links.adjacency(graphs), owners(graphs.node_ptr)
    shifts = data.graphs.node_ptr[data.rows[indices]] - graphs.node_ptr[:-1]
    seen = []
    for engine, own in models:
        network, batch = engine.network.eval(), own.batch(indices).to(engine.device)
        assert isinstance(network, LinkNetwork)
        seen.append((engine, network, network.node_states(batch), network.context(batch)))

    best = pl.DataFrame(schema=_SCHEMA)
    for ends in adjacency.all_free(_PAIRS_AT_ONCE):
        if links.directed:
            ends = np.hstack([way[:, adjacency.may_point(way)] for way in (ends, ends[::-1])])
        graph, features, total = graph_of[ends[0]], adjacency.features(ends), np.zeros(ends.shape[1])
        for engine, network, states, context in seen:
            index, pair_attr, owner = (torch.from_numpy(array).to(engine.device) for array in (ends, features, graph))
            vectors = network.pair_vectors(states, index, pair_attr if network.reads_pair_features else None)
            total += engine.task.probabilities(network.score(vectors, context, owner).cpu().numpy())[:, 1]
        block = pl.DataFrame([indices[graph], *(ends + shifts[graph]), total / len(seen)], schema=_SCHEMA, orient="col")
        # Symmetric nodes tie but for rounding, which differs with the batch.
        order = ["graph", -pl.col("p_link").round(5), "source", "target"]
        best = pl.concat([best, block]).sort(order).filter(pl.int_range(pl.len()).over("graph") < top_k)
    return best
