"""How results look. They go to standard output; notes and the progress bar go to standard error."""

import logging
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from graphtrain.commands.sweep import SweepResult
    from graphtrain.report.comparison import Comparison


def _console(stderr: bool = False) -> Console:
    # Users' text is never markup, and piped lines are never wrapped.
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        force_terminal=is_terminal,
        width=None if is_terminal else 10_000,
    )


class Display(logging.Handler):
    """Each note once, and one progress bar where there is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.console = _console(stderr=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
        )
        self.bar = Progress(*columns, console=self.console, transient=True, refresh_per_second=4, redirect_stdout=False)
        self.task = self.bar.add_task("", detail="")
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if state := getattr(record, "progress", None):
            if self.console.is_terminal:
                self.bar.tasks[0].total, self.bar.tasks[0].finished_time = state.total, None
                self.bar.update(self.task, description=state.label, completed=state.done, detail=state.detail)
                self.bar.start()
            return
        message = record.getMessage()
        if message.startswith("Data:") and message not in self.shown:
            self.shown = {topic for topic in self.shown if topic.startswith(("Data:", "Engine:"))}
        # Folds and jobs would repeat each note with slightly different figures.
        topic = message if message.startswith(("Data:", "Engine:")) or "failed" in message else message.split(": ")[0]
        if record.levelno >= logging.INFO and topic not in self.shown:
            self.shown.add(topic)
            prefix = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}.get(
                record.levelno, ""
            )
            self.console.print(Text.assemble(prefix, message), soft_wrap=True)

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
        super().close()


def say(text: str) -> None:
    _console().print(text, soft_wrap=True)


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def print_table(header: list[str], rows: list[list[str]], left: int = 1) -> None:
    console = _console()
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for i, name in enumerate(header):
        table.add_column(Text(name), justify="left" if i < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print()
    console.print(table)
    console.print()


def _figure(value: float | None, deviation: float | None = None, form: str = ".4f") -> str:
    return "-" if value is None else f"{value:{form}}" + ("" if deviation is None else f" +/- {deviation:{form}}")


def show_metrics(metrics: dict[str, Any], path: Path | None = None) -> None:
    parts = [part for part in ("val", "test") if any(value is not None for value in metrics[part].values())]
    rows = [
        [name, *(_figure(metrics[part][name], metrics.get(f"{part}_std", {}).get(name)) for part in parts)]
        for name in metrics["test"]
    ]
    print_table(["metric", *({"val": "validation"}.get(part, part) for part in parts)], rows)
    runs = metrics.get("runs", [])
    if sum(map(len, runs)) > 1:
        over = f"{len(runs)} folds" if len(runs) > 1 else f"{len(runs[0])} repeats"
        say(f"Mean and standard deviation over {over}.")
    elif path is not None and not runs:
        say(f"Scores of epoch {metrics['best_epoch']}, chosen on validation data.")
    if path is not None:
        say(f"Saved in {short(path)}")


def show_sweep(result: "SweepResult") -> None:
    score = result.score
    columns = {
        result.ranked_on: ".4f",
        f"val_{score}": ".4f",
        f"test_{score}": ".4f",
        "seconds_per_epoch": ".3f",
        "graphs_per_second": ",.0f",
        "peak_memory_mb": ",.0f",
    }
    titles = {"seconds_per_epoch": "s/epoch", "graphs_per_second": "graphs/s", "peak_memory_mb": "peak MB"}
    jobs = result.summary.to_dicts()
    rows = [
        [
            str(job["job"]),
            *(job[key] for key in result.swept),
            *(_figure(job[name], form=form) for name, form in columns.items()),
        ]
        for job in jobs
    ]
    print_table(
        ["job", *result.swept, *(titles.get(name, name.replace("accuracy", "acc")) for name in columns)],
        rows,
        1 + len(result.swept),
    )
    for job in jobs:
        if job["cause"]:
            say(f"Job {job['job']} failed: {job['cause']}")
    say(f"Ranked on {result.ranked_on}. Saved in {short(result.path)}")


def show_settings(settings: dict[str, Any], path: Path) -> None:
    chosen = " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()
    )
    say(f"Best on validation data: {chosen or 'the config as given'}")
    say(f"To run it: graphtrain train --config-dir {shlex.quote(short(path / 'conf'))} --config-name best")


def show_comparison(comparison: "Comparison", out: Path) -> None:
    print_table(*comparison.table("+/-"), left=2)
    say(f"{comparison.method}\nSaved as CSV, Markdown, LaTeX and HTML in {short(out)}\n\n{comparison.verdict}")


def show_inspection(report: dict[str, Any], batch: Any) -> None:
    stats = report["statistics"]
    spreads = {"nodes in a graph": "nodes_per_graph", "edges in a graph": "edges_per_graph", "degree": "degree"}
    print_table(
        ["", "min", "median", "mean", "max"],
        [[title, *(f"{round(v, 1):,g}" for v in stats[key].values())] for title, key in spreads.items()],
    )
    total = report["data"]["graphs"]
    if report["source"]["task"] == "multilabel":
        print_table(
            ["label", "positive", "negative", "missing"],
            [[name, *(f"{n:,}" for n in counts.values())] for name, counts in stats["class_counts"].items()],
        )
    elif stats["class_counts"]:
        print_table(
            ["class", "graphs", "share"],
            [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in stats["class_counts"].items()],
        )
    say(
        ", ".join(
            f"{key.replace('_', ' ')}: {stats[key]:,}"
            for key in ("isolated_nodes", "edgeless_graphs", "self_loops", "merged_edges")
        )
    )
    say(f"Warnings: {len(report['warnings']) or 'none'}")
    if batch is not None:
        meanings = {
            "x": "a row for each node, the first graph's and then the second's",
            "edge_index": f"sources, then targets; the second graph's are offset by {int(batch.ptr[1])}",
            "batch": "the graph of each node",
            "ptr": "where each graph's nodes start, and where the last one's end",
        }
        for name, meaning in meanings.items():
            say(f"\n{name} {list(batch[name].shape)}: {meaning}\n{batch[name].numpy().round(2)}")


def show_doctor(report: dict[str, Any]) -> None:
    say("Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
    say(
        "Devices: "
        + ", ".join(f"{device} ({name})" if device != "cpu" else device for device, name in report["devices"].items())
    )
    say("Extras: " + ", ".join(f"{name} {'yes' if present else 'no'}" for name, present in report["extras"].items()))
    for check in report["checks"]:
        say(f"{'ok  ' if check['ok'] else 'FAIL'} {check['device']:<6} {check['name']}: {check['detail']}")
    failed = sum(not check["ok"] for check in report["checks"])
    say(
        f"{failed} of {len(report['checks'])} checks failed."
        if failed
        else f"All {len(report['checks'])} checks passed."
    )
