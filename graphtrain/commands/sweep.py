"""`graphtrain train -m`: a job for each combination of values, then one table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from graphtrain.commands.jobs import run_jobs, with_threads
from graphtrain.commands.train import data_hashes, failure, load, train_job
from graphtrain.config import Composer, expand_sweep
from graphtrain.errors import InputError, RunError
from graphtrain.events import listening
from graphtrain.files import read_json
from graphtrain.report.figures import save_sweep_plot
from graphtrain.report.pages import write_sweep_page
from graphtrain.runs import folder as names
from graphtrain.runs.folder import RunFolder, Transcript, new_path
from graphtrain.runs.provenance import versions
from graphtrain.schema import METRICS, check
from graphtrain.spreadsheet import read_csv, write_csv
from graphtrain.training.distributed import launched_team

PLOT = "sweep.png"


@dataclass(frozen=True)
class SweepResult:
    path: Path
    swept: list[str]
    ranked_on: str
    score: str
    summary: pl.DataFrame

    @property
    def failed(self) -> int:
        return int((self.summary["state"] != "finished").sum())


class _JobsFailed(RunError):
    pass


def sweep(composer: Composer, arguments: Sequence[str], command: str, launcher: Sequence[str] = ()) -> SweepResult:
    swept, combinations = expand_sweep(arguments)
    jobs: list[dict[str, Any]] = []
    configs = []
    for combination in combinations:
        values = {
            key: value
            for key, _, value in (argument.lstrip("+").partition("=") for argument in combination)
            if key in swept
        }
        try:
            configs.append(composer.compose(combination))
            at_once = min(configs[-1].jobs, len(combinations))
            # `jobs` is spent on the sweep, and not again on each job's folds.
            config = (configs[-1] if launcher else with_threads(configs[-1], at_once)).but(jobs=1)
            jobs.append({"values": values, "config": config.model_dump(), "error": None})
        except InputError as error:
            jobs.append({"values": values, "config": None, "error": str(error)})
    if not configs:
        raise InputError(jobs[0]["error"])
    if launched_team(configs[0].num_devices):
        raise InputError(
            "Under torchrun or srun, a command trains one run. Sweep with plain `graphtrain train -m ... "
            "num_devices=N`, or launch once for each value."
        )
    folder = RunFolder(Path(configs[0].out) if configs[0].out else new_path("sweep"))
    folder.require_unused()
    plan = {"swept": swept, "side_by_side": min(configs[0].jobs, len(jobs)), "jobs": jobs}
    record = {"command": command, "versions": versions(), "launcher": list(launcher)}
    return finish_sweep(folder, plan, record, is_new=True)


def _check_data(plan: dict[str, Any]) -> list[dict[str, str] | None]:
    """Pack, check and hash each distinct data set and split, once. If none is usable, the sweep stops."""
    configs = [check(job["config"]) for job in plan["jobs"] if job["config"]]
    hashes: list[dict[str, str] | None] = []
    for config in {config.model_dump_json(include={"dataset", "task", "split"}): config for config in configs}.values():
        try:
            hashes.append(data_hashes(*load(config)))
        except InputError as error:
            hashes.append(None)
            last_error = error
    if not any(hashes):
        raise last_error
    return hashes


def finish_sweep(folder: RunFolder, plan: dict[str, Any], record: dict[str, Any], is_new: bool) -> SweepResult:
    transcript = Transcript()
    with listening(transcript):
        hashes = _check_data(plan)
        if not is_new and any(old and old != new for old, new in zip(record["data_hashes"], hashes, strict=True)):
            raise InputError(
                f"The data or split of {folder.path} has changed since it started. Restore it, or start a new sweep."
            )
        beginning = (plan, record | {"data_hashes": hashes}) if is_new else None
        with suppress(_JobsFailed), folder.working("sweep", transcript, beginning):
            task = partial(_run_job, plan["jobs"], folder, record["command"])
            run_jobs(task, len(plan["jobs"]), "Job", plan["side_by_side"], record["launcher"], folder.path)
            result = _gather(folder, plan, record["command"], list(transcript.warnings))
            if result.failed:
                raise _JobsFailed(f"{result.failed} of {len(plan['jobs'])} jobs failed")
    return result


def _run_job(jobs: list[dict[str, Any]], folder: RunFolder, command: str, index: int) -> None:
    if jobs[index]["error"]:
        RunFolder(folder / str(index)).record_end("run", InputError(jobs[index]["error"]))
    else:
        train_job(check(jobs[index]["config"] | {"out": str(folder / str(index))}), command)


def _gather(folder: RunFolder, plan: dict[str, Any], command: str, warnings: list[str]) -> SweepResult:
    rows, curves = [], {}
    for index, job in enumerate(plan["jobs"]):
        run = RunFolder(folder / str(index))
        cause = failure(run)
        rows.append(
            {"job": index}
            | job["values"]
            | {"state": "failed" if cause else "finished"}
            | ({} if cause else _measures(run))
            | {"cause": cause}
        )
        if not cause:
            curves[index] = read_csv(run.folds()[0][0] / names.HISTORY)
    monitors = {job["config"]["monitor"] for job in plan["jobs"] if job["config"]}
    ranked_on = f"val_{monitors.pop() if len(monitors) == 1 else 'loss'}"
    if ranked_on == "val_loss" and "class_weights" in plan["swept"]:
        # Losses under different weights cannot be compared.
        ranked_on = "val_balanced_accuracy"
    if "link.negatives" in plan["swept"]:
        # Of the metrics, only this does not move with the balance of the labels.
        ranked_on = "val_auroc"
    measures = [f"{part}_{name}" for part in ("val", "test") for name in METRICS] + [
        "seconds_per_epoch",
        "graphs_per_second",
        "peak_memory_mb",
        "peak_gpu_memory_mb",
    ]
    schema = (
        {"job": pl.Int64}
        | dict.fromkeys([*plan["swept"], "state"], pl.String)
        | dict.fromkeys(measures, pl.Float64)
        | {"best_epoch": pl.Int64, "cause": pl.String}
    )
    summary = pl.DataFrame(rows, schema=schema).sort(
        ranked_on, descending=ranked_on != "val_loss", nulls_last=True, maintain_order=True
    )
    rank = pl.when(pl.col("state") == "finished").then(pl.int_range(1, summary.height + 1))
    summary = summary.select(rank.alias("rank"), pl.all())
    write_csv(folder / names.SUMMARY, [summary])
    if curves:
        save_sweep_plot(folder / PLOT, summary, plan["swept"], curves)
    is_link = any(job["config"]["task"] == "link" for job in plan["jobs"] if job["config"])
    score = ("auroc" if is_link else "accuracy") if ranked_on == "val_loss" else ranked_on.removeprefix("val_")
    write_sweep_page(folder / names.REPORT, summary, plan["swept"], curves, ranked_on, score, warnings, command)
    return SweepResult(folder.path, plan["swept"], ranked_on, score, summary)


def _measures(job: RunFolder) -> dict[str, Any]:
    metrics = job.metrics()
    runs = [run for group in job.folds() for run in group]
    history = pl.concat([read_csv(run / names.HISTORY) for run in runs], how="vertical_relaxed")
    graphs = len(read_json(runs[0] / names.SPLIT)["train"])
    return {f"{part}_{name}": metrics[part][name] for part in ("val", "test") for name in METRICS} | {
        "best_epoch": metrics["best_epoch"],
        "seconds_per_epoch": history["epoch_seconds"].median(),
        "graphs_per_second": (graphs / history["train_seconds"]).median(),
        "peak_memory_mb": history["peak_memory_mb"].max(),
        "peak_gpu_memory_mb": history["peak_gpu_memory_mb"].max(),
    }
