"""Gathering what the report of a run or a study shows."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.commands.results import Results, sample_of
from graphtrain.data.dataset import Dataset
from graphtrain.report.pages import write_run_page
from graphtrain.runs.folder import REPORT, RunFolder
from graphtrain.statistics import Predicted, headline_metric


def write_report(
    folder: RunFolder, groups: list[list[RunFolder]], data: Dataset, metrics: dict[str, Any], warnings: list[str]
) -> None:
    results, config = Results.of(groups, data), folder.config()
    metric = headline_metric(data.task, data.targets)
    if metrics["test"][metric] is None:
        metric = "accuracy"
    # Each test graph once: the first repeat of each fold.
    tested = np.concatenate(results.graphs)
    fold_of = np.repeat(np.arange(len(groups)), list(map(len, results.graphs)))
    _, earliest, inverse = np.unique(tested, return_index=True, return_inverse=True)
    first = np.flatnonzero(fold_of == fold_of[earliest][inverse])
    pooled = Predicted(
        *(np.concatenate(arrays)[first] for arrays in zip(*(fold[0] for fold in results.predicted), strict=True))
    )
    commands = [folder.provenance()["command"]] + [f"graphtrain reproduce {shlex.quote(str(folder.path))}"] * (
        folder.kind != "search"
    )
    write_run_page(
        folder / REPORT,
        title=f"{config.model.name} on {Path(data.name).name}",
        data=data,
        metrics=metrics,
        sample=sample_of(data, metric, results, results.predicted),
        histories=results.histories,
        graphs=tested[first],
        pairs=pl.concat(results.rows)[first] if data.task.of_pairs else None,
        pooled=pooled,
        warnings=warnings,
        commands=commands,
    )
