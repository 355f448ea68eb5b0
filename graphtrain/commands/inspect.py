"""`graphtrain inspect`: what is in the data, and what is wrong with it."""

from typing import Any

import numpy as np
from torch_geometric.data import Batch

from graphtrain.commands.loading import describe, fit_features, open_data, split_data
from graphtrain.data.batching import GraphDataset
from graphtrain.data.features import Features
from graphtrain.data.inspection import findings, statistics
from graphtrain.errors import InputError
from graphtrain.events import listening, log
from graphtrain.runs.folder import Transcript
from graphtrain.schema import Config, ModelSpec


def inspect(config: Config, with_batch: bool) -> tuple[dict[str, Any], Batch | None]:
    """With `with_batch`, also a batch of the two smallest graphs that have edges."""
    transcript, batch = Transcript(), None
    with listening(transcript):
        data = open_data(config)
        describe(data, config.model)
        try:
            splits = split_data(data, config)
        except InputError as error:
            # Data too small to train on can still be looked at.
            if config.split.method != "auto":
                raise
            log.warning("%s", error)
        else:
            for finding in findings(data, splits, config.dataset.graph_features, unused_columns=True):
                log.warning("%s", finding.text)
        if data.side_columns:
            # For its counts of empty and cut cells.
            GraphDataset.of(data, fit_features(config, data, np.arange(len(data))))
        if with_batch:
            # Plain graphs, whatever the model, since this shows how nodes are offset.
            features = Features.fit(
                data,
                np.arange(len(data)),
                ModelSpec(layer="mlp", random_walk_steps=config.model.random_walk_steps),
                config.features.continuous,
                config.dataset,
            )
            graphs = GraphDataset.of(data, features)
            batch = graphs.batch(np.lexsort((graphs.node_counts, graphs.edge_counts == 0))[:2])
    source = {
        "format": data.source.format,
        "directed": data.source.directed,
        "labels": [] if data.task.of_pairs else data.task.labels,
        "task": data.task.kind,
    }
    return {
        "data": data.counts(),
        "source": source,
        "statistics": statistics(data),
        "warnings": list(transcript.warnings),
    }, batch
