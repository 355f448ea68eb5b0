"""Matplotlib figures, drawn without pyplot so that a notebook's backend is left alone."""

import base64
import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from graphtrain.files import atomic
from graphtrain.tasks import as_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE = "#1f6fb2", "#d9730d"
_MOST_IN_LEGEND = 12


def panels(columns: int, rows: int = 1, size: tuple[float, float] = (4.6, 3.3)) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: object, most: int = 40) -> str:
    """A user's text, which Matplotlib must not read as mathematics."""
    short = str(text) if len(str(text)) <= most else "…" + str(text)[1 - most :]
    return short.replace("$", r"\$")


def job_names(summary: pl.DataFrame, swept: list[str]) -> dict[int, str]:
    return {
        row["job"]: ", ".join(literal(row[key], 20) for key in swept) or str(row["job"])
        for row in summary.iter_rows(named=True)
    }


def draw_against_swept(
    axis: "Axes", summary: pl.DataFrame, swept: list[str], columns: dict[str, str], title: str
) -> None:
    """`columns` maps each column of the summary to its name in the legend."""
    done = summary.filter(pl.col("state") == "finished").sort("job")
    is_numeric = len(swept) == 1 and all(as_number(value) is not None for value in done[swept[0]])
    if is_numeric:
        done = done.sort(pl.col(swept[0]).cast(pl.Float64))
    for (column, label), colour in zip(columns.items(), (BLUE, ORANGE), strict=False):
        axis.plot(range(done.height), done[column].to_numpy(), "o-" if is_numeric else "o", color=colour, label=label)
    names = list(job_names(done, swept).values())
    is_crowded = sum(map(len, names)) > 40
    axis.set_xticks(range(done.height), names, rotation=40 if is_crowded else 0, ha="right" if is_crowded else "center")
    axis.set(xlabel=", ".join(swept) or "job", title=title, xlim=(-0.4, done.height - 0.6))
    if len(columns) > 1:
        axis.legend(frameon=False)
    else:
        axis.set_ylim(0, 1.1 * axis.get_ylim()[1])


def draw_sweep_losses(
    axes: list["Axes"], summary: pl.DataFrame, swept: list[str], curves: dict[int, pl.DataFrame]
) -> None:
    names = job_names(summary, swept)
    for axis, column, title in zip(axes, ("train_loss", "val_loss"), ("Training loss", "Validation loss"), strict=True):
        for job, history in curves.items():
            axis.plot(history["epoch"], history[column], label=names[job], linewidth=1.2)
        axis.set(xlabel="epoch", title=title)
        axis.locator_params(axis="x", integer=True)
    if len(curves) <= _MOST_IN_LEGEND:
        axes[0].legend(title=", ".join(swept), frameon=False, fontsize="small")


def _image(figure: "Figure") -> str:
    """A data URI. Inside an img element, an SVG can neither run nor fetch anything."""
    import matplotlib

    # With text left as text, the browser's fonts cover every script.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def learning_curves(histories: list[pl.DataFrame], metric: str, best_epoch: int | None) -> str:
    figure, (losses, scores) = panels(2, size=(5, 2.9))
    style: dict[str, Any] = {
        "linewidth": 1.4,
        "alpha": 1 if len(histories) == 1 else 0.4,
        "marker": "o" if len(histories[0]) == 1 else None,
    }
    for history in histories:
        losses.plot(history["epoch"], history["train_loss"], color=BLUE, **style)
        losses.plot(history["epoch"], history["val_loss"], color=ORANGE, **style)
        scores.plot(history["epoch"], history[f"val_{metric}"].cast(pl.Float64).to_numpy(), color=ORANGE, **style)
    for axis, title in ((losses, "Loss"), (scores, f"Validation {metric}")):
        axis.set(xlabel="epoch", title=title)
        axis.locator_params(axis="x", integer=True)
        if best_epoch is not None:
            axis.axvline(best_epoch, color="grey", linestyle=":")
    losses.legend(losses.lines[:2], ["training", "validation"], frameon=False)
    return _image(figure)


def ranking_curves(problems: dict[str, tuple[np.ndarray, np.ndarray]]) -> str:
    from sklearn.metrics import precision_recall_curve, roc_curve

    figure, (roc, recall) = panels(2, size=(5, 3.2))
    defined = {name: problem for name, problem in problems.items() if 0 < problem[1].sum() < len(problem[1])}
    for scores, positive in defined.values():
        roc.plot(*roc_curve(positive, scores)[:2], linewidth=1.2)
        precisions, recalls, _ = precision_recall_curve(positive, scores, drop_intermediate=True)
        recall.step(recalls, precisions, where="post", linewidth=1.2)
    if 0 < len(defined) <= _MOST_IN_LEGEND:
        roc.legend(
            roc.lines,
            [" " + literal(name, 20) for name in defined],
            frameon=False,
            fontsize="small",
            loc="lower right",
            ncols=1 + len(defined) // 7,
        )
    roc.plot([0, 1], [0, 1], color="grey", linestyle=":")
    roc.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC")
    recall.set(xlabel="recall", ylabel="precision", title="Precision and recall", ylim=(0, 1.05))
    return _image(figure)


def sweep_pictures(
    summary: pl.DataFrame, swept: list[str], curves: dict[int, pl.DataFrame], score: str
) -> list[tuple[str, str]]:
    costs, axes = panels(3, size=(3.4, 3))
    draw_against_swept(axes[0], summary, swept, {f"val_{score}": "validation", f"test_{score}": "test"}, score)
    draw_against_swept(axes[1], summary, swept, {"graphs_per_second": ""}, "Graphs a second")
    draw_against_swept(axes[2], summary, swept, {"peak_memory_mb": ""}, "Peak memory (MB)")
    losses, axes = panels(2, size=(5, 3))
    draw_sweep_losses(axes, summary, swept, curves)
    return [("Score, speed and memory", _image(costs)), ("Learning curves", _image(losses))]


def save_sweep_plot(path: Path, summary: pl.DataFrame, swept: list[str], curves: dict[int, pl.DataFrame]) -> None:
    figure, axes = panels(3)
    draw_sweep_losses(axes[:2], summary, swept, curves)
    draw_against_swept(axes[2], summary, swept, {"graphs_per_second": ""}, "Training graphs a second")
    with atomic(path) as staged, warnings.catch_warnings(action="ignore"):
        figure.savefig(staged, format="png", dpi=110)
