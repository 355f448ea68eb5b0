"""report.html: one file that needs no network and runs no script."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import polars as pl

from graphtrain.data.dataset import Dataset
from graphtrain.data.graphs import gather_rows
from graphtrain.files import write_text
from graphtrain.report import figures
from graphtrain.report.drawing import draw
from graphtrain.statistics import Predicted, Sample
from graphtrain.tasks import MISSING, Task, confusion
from graphtrain.version import __version__

_MISTAKES = 6
_MOST_IN_MATRIX = 30


def render(path: Path, template: str, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphtrain.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = lambda value: "n/a" if value is None else f"{value:.3f}"
    write_text(path, environment.get_template(template).render(version=__version__, **content))


def write_run_page(
    path: Path,
    *,
    title: str,
    data: Dataset,
    metrics: dict[str, Any],
    sample: Sample,
    histories: list[pl.DataFrame],
    graphs: np.ndarray,
    pairs: pl.DataFrame | None,
    pooled: Predicted,
    warnings: list[str],
    commands: list[str],
) -> None:
    """`pooled` has the answers for the test graphs `graphs`, over all folds; for links, for their `pairs`."""
    task = data.task
    problems = task.one_against_rest(pooled.probabilities, pooled.targets)
    if pairs is not None:
        task = replace(task, classes=["no link", "link"])
        shared = pairs["common_neighbours"].cast(pl.Int64).to_numpy()
        problems = {"model": problems["1"], "common neighbours": (shared, pooled.targets == 1)}
    matrix = (
        None
        if task.multilabel or task.width > _MOST_IN_MATRIX
        else confusion(pooled.decided, pooled.targets, task.width)
    )
    render(
        path,
        "run.html",
        title=title,
        task=task,
        metrics=metrics,
        metric=sample.metric,
        interval=sample.interval(),
        test_graphs=len(np.unique(graphs)),
        learning=figures.learning_curves(histories, sample.metric, metrics["best_epoch"]),
        ranking=figures.ranking_curves(problems),
        matrix=None if matrix is None else matrix.tolist(),
        classes=_by_class(task, pooled),
        mistakes=_mistakes(data, task, graphs, pairs, pooled),
        warnings=warnings,
        commands=commands,
    )


def write_sweep_page(
    path: Path,
    summary: pl.DataFrame,
    swept: list[str],
    curves: dict[int, pl.DataFrame],
    ranked_on: str,
    score: str,
    warnings: list[str],
    command: str,
) -> None:
    render(
        path,
        "sweep.html",
        title=f"Sweep over {', '.join(swept) or 'one job'}",
        jobs=summary.to_dicts(),
        swept=swept,
        ranked_on=ranked_on,
        score=score,
        pictures=figures.sweep_pictures(summary, swept, curves, score) if curves else [],
        warnings=warnings,
        commands=[command],
    )


def _by_class(task: Task, pooled: Predicted) -> list[dict[str, Any]]:
    """For multilabel, the positive class of each label."""
    rows = []
    for i, name in enumerate(task.labels if task.multilabel else task.classes):
        if task.multilabel:
            known = pooled.targets[:, i] != MISSING
            said, true = pooled.decided[known, i] == 1, pooled.targets[known, i] == 1
        else:
            said, true = pooled.decided == i, pooled.targets == i
        hits, claimed, present = int((said & true).sum()), int(said.sum()), int(true.sum())
        shares = {"precision": (hits, claimed), "recall": (hits, present), "f1": (2 * hits, claimed + present)}
        counts = {
            "name": name,
            "graphs": present,
            "hits": hits,
            "false_alarms": claimed - hits,
            "missed": present - hits,
        }
        rows.append(counts | {key: part / whole if whole else None for key, (part, whole) in shares.items()})
    return rows


def _mistakes(
    data: Dataset, task: Task, graphs: np.ndarray, pairs: pl.DataFrame | None, pooled: Predicted
) -> list[dict[str, Any]]:
    decided, targets = (array.reshape(len(graphs), -1) for array in (pooled.decided, pooled.targets))
    if task.multilabel:
        confidence = np.where(decided == 1, pooled.probabilities, 1 - pooled.probabilities)
        names = [task.classes[1 - task.positive], task.classes[task.positive]]
    else:
        confidence, names = np.take_along_axis(pooled.probabilities, decided, axis=1), task.classes
    confidence = np.where((decided != targets) & (targets != MISSING), confidence, -1)
    found = []
    for row in np.argsort(-confidence.max(axis=1), kind="stable")[:_MISTAKES]:
        label = confidence[row].argmax()
        if confidence[row, label] >= 0:
            stored = data.rows[graphs[[row]]]
            ends = [] if pairs is None else list(pairs.select("source", "target").row(int(row)))
            ids = (
                data.store.content.ids_of_nodes(gather_rows(data.graphs.node_ptr, stored)[0]).to_list() if ends else []
            )
            found.append(
                {
                    "id": data.ids[int(graphs[row])],
                    "label": " to ".join(ends) or task.labels[label],
                    "true": names[targets[row, label]],
                    "said": names[decided[row, label]],
                    "confidence": confidence[row, label],
                    "drawing": draw(data.graphs.take(stored), [ids.index(end) for end in ends if end in ids]),
                }
            )
    return found
