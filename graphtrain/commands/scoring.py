"""What a run reports for one part of its split: metrics, a row for each answer, and for links a row for each graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.batching import GraphDataset, LinkDataset
from graphtrain.data.dataset import Dataset
from graphtrain.statistics import ranking_by_group
from graphtrain.tasks import Scores, Task, ranking_scores

BASELINE = "common_neighbours"


@dataclass(frozen=True)
class Scored:
    metrics: Scores
    predictions: pl.DataFrame
    by_task: dict[str, Scores] | None = None
    by_graph: pl.DataFrame | None = None


def score(
    task: Task, data: Dataset, graphs: GraphDataset, part: str, indices: np.ndarray, logits: np.ndarray
) -> Scored:
    targets, probabilities = graphs.targets_of(indices), task.probabilities(logits)
    metrics = task.score(logits, targets)
    answers = task.class_columns("label", targets) | task.prediction_columns(probabilities)
    if not isinstance(graphs, LinkDataset):
        by_task = task.score_parts(probabilities, targets) if task.multilabel else None
        return Scored(metrics, pl.DataFrame(_named(data, indices, part) | answers), by_task)

    pairs = graphs.scored_pairs(indices)
    owners, shared, is_link = pairs["graph"].to_numpy(), pairs[BASELINE].to_numpy(), targets == 1
    ends = {end: data.store.content.ids_of_nodes(pairs[end].to_numpy()) for end in ("source", "target")}
    predictions = pl.DataFrame(_named(data, owners, part) | ends | answers | {BASELINE: shared})
    places = np.searchsorted(indices, owners)
    by_graph = _named(data, indices, part) | {"pairs": np.bincount(places, minlength=len(indices))}
    for prefix, scores in (("", probabilities[:, 1]), (f"{BASELINE}_", shared / (1.0 + shared))):
        own = ranking_by_group(scores, is_link, places, len(indices))
        by_graph |= {prefix + name: pl.Series(values).fill_nan(None) for name, values in own.items()}
        metrics |= {prefix + name: value for name, value in ranking_scores(scores, is_link).items()}
        metrics |= {f"{prefix}{name}_by_graph": by_graph[prefix + name].mean() for name in own}
    return Scored(metrics, predictions, by_graph=pl.DataFrame(by_graph))


def _named(data: Dataset, indices: np.ndarray, part: str) -> dict[str, Any]:
    return {"id": data.ids.gather(indices), "split": pl.repeat(part, len(indices), eager=True)}
