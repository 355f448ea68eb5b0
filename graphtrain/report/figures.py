"""Matplotlib figures, drawn without pyplot so that a notebook's backend is left alone."""

from pathlib import Path
from typing import TYPE_CHECKING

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
    return {row["job"]: ", ".join(literal(row[key], 20) for key in swept) or str(row["job"]) for row in summary.iter_rows(named=True)}


def draw_against_swept(axis: "Axes", summary: pl.DataFrame, swept: list[str], columns: dict[str, str], title: str) -> None:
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


def draw_sweep_losses(axes: list["Axes"], summary: pl.DataFrame, swept: list[str], curves: dict[int, pl.DataFrame]) -> None:
    names = job_names(summary, swept)
    for axis, column, title in zip(axes, ("train_loss", "val_loss"), ("Training loss", "Validation loss"), strict=True):
        for job, history in curves.items():
            axis.plot(history["epoch"], history[column], label=names[job], linewidth=1.2)
        axis.set(xlabel="epoch", title=title)
        axis.locator_params(axis="x", integer=True)
    if len(curves) <= _MOST_IN_LEGEND:
        axes[0].legend(title=", ".join(swept), frameon=False, fontsize="small")


def save_sweep_plot(path: Path, summary: pl.DataFrame, swept: list[str], curves: dict[int, pl.DataFrame]) -> None:
    figure, axes = panels(3)
    draw_sweep_losses(axes[:2], summary, swept, curves)
    draw_against_swept(axes[2], summary, swept, {"graphs_per_second": ""}, "Training graphs a second")
    with atomic(path) as staged:
        figure.savefig(staged, format="png", dpi=110)
