"""`graphtrain train`: one run, or a study of folds and repeats."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from graphtrain.commands import run as single
from graphtrain.commands.jobs import run_jobs, with_threads
from graphtrain.commands.loading import describe, open_data, split_data
from graphtrain.commands.reporting import write_report
from graphtrain.data.dataset import Dataset
from graphtrain.data.inspection import findings
from graphtrain.data.splits import Split
from graphtrain.engines.devices import computing
from graphtrain.errors import InputError, RunError, counted
from graphtrain.events import listening, log
from graphtrain.files import json_digest, write_json
from graphtrain.runs.folder import METRICS, RunFolder, Transcript, describe_error, new_path
from graphtrain.runs.provenance import provenance
from graphtrain.schema import Config
from graphtrain.tasks import summarise
from graphtrain.training.distributed import launched_team

Loaded = tuple[Dataset, list[Split]]


@dataclass(frozen=True)
class Result:
    path: Path
    metrics: dict[str, Any]


def train(
    config: Config,
    command: str,
    launcher: Sequence[str] = (),
    resuming: bool = False,
    within_study: Loaded | bool = False,
) -> Result:
    """A study hands its runs the data it has opened, where they share its process."""
    name = config.dataset.name or Path(config.dataset.path or "data").stem
    folder = RunFolder(Path(config.out) if config.out else new_path(f"{name}_{config.model.name}"))
    if not resuming:
        folder.require_unused()
    transcript = Transcript()
    with listening(transcript):
        data, splits = within_study if isinstance(within_study, tuple) else load(config, checked=not within_study)
        if resuming:
            require_same_data(folder, data, splits)
        folds = chosen_folds(config, splits)
        count = len(folds) * config.repeats
        if count > 1 and launched_team(config.num_devices):
            raise InputError(
                "Under torchrun or srun, a command trains one run. "
                "Pick it with split.fold=K and seed=N, one launch each."
            )
        if launcher and count == 1:
            raise InputError("hydra/launcher spreads a sweep, folds or repeats, and this is a single run. Add -m.")
        config = config.but(out=str(folder.path))
        # A launcher's jobs find their own cores and devices, wherever they land.
        config = config if launcher else with_threads(config, min(config.jobs, count))
        with computing(config.threads):
            run = single.prepare(config.but(device="cpu") if launcher else config, data, splits[folds[0]])
            config = run.config if count == 1 else config
            record = provenance(config, command, launcher, data_hashes(data, splits), run.engine.device)
            with folder.working(
                "run" if count == 1 else "study", transcript, None if resuming else (config.model_dump(), record)
            ):
                if count == 1:
                    metrics, groups = single.finish(run, folder), [[folder]]
                else:
                    del run
                    members = member_configs(config, folds, len(folds) > 1)
                    groups = train_members(members, config, command, launcher, (data, splits))
                    metrics = gather_study(folder, groups)
                if not within_study:
                    write_report(folder, groups, data, metrics, list(transcript.warnings))
    return Result(folder.path, metrics)


def data_hashes(data: Dataset, splits: list[Split]) -> dict[str, str]:
    parts = (
        hashlib.sha256(part.astype("<i8").tobytes()).hexdigest() for s in splits for part in (s.train, s.val, s.test)
    )
    return data.hashes | {"split_hash": json_digest(list(parts))}


def require_same_data(folder: RunFolder, data: Dataset, splits: list[Split]) -> None:
    if not data_hashes(data, splits).items() <= folder.provenance().items():
        raise InputError(
            f"The data or split of {folder.path} has changed since it started, so it cannot be resumed. "
            f"Restore it, or start a new run."
        )


def chosen_folds(config: Config, splits: list[Split]) -> list[int]:
    return list(range(len(splits))) if config.split.fold is None else [config.split.fold]


def load(config: Config, checked: bool = True) -> Loaded:
    data = open_data(config)
    describe(data, config.model)
    splits = split_data(data, config)
    chosen = [splits[fold] for fold in chosen_folds(config, splits)]
    sizes = (
        f"{len(chosen[0].train):,} training, {len(chosen[0].val):,} validation and {len(chosen[0].test):,} test graphs"
    )
    log.info("Split: %s", sizes if len(chosen) == 1 else f"{len(chosen)} folds, the first with {sizes}")
    for finding in findings(data, chosen, config.dataset.graph_features, unused_columns=False) if checked else ():
        if finding.serious:
            log.warning("%s", finding.text)
    return data, splits


def train_job(config: Config, command: str, within_study: Loaded | bool = False) -> None:
    """Bring the folder `config.out` to its end from wherever it stands; a failure is recorded there."""
    folder = RunFolder(Path(config.out or ""))
    if folder.is_finished:
        return
    try:
        train(
            folder.config() if folder.is_started else config,
            command,
            resuming=folder.is_started,
            within_study=within_study,
        )
    except Exception as error:
        if not folder.is_started:
            folder.record_end("run", error)
        log.warning("%s failed: %s", folder.path.name, describe_error(error))


def failure(folder: RunFolder) -> str | None:
    if folder.is_finished:
        return None
    status = folder.status() if (folder / "status.json").exists() else {}
    return status.get("cause") or "its process ended before it did"


def member_configs(config: Config, folds: list[int], several_folds: bool) -> list[list[Config]]:
    """A config for each repeat of each fold."""

    def member(fold: int, repeat: int) -> Config:
        name = "_".join([f"fold_{fold}"] * several_folds + [f"repeat_{repeat}"] * (config.repeats > 1)) or "best"
        split = config.split.but(fold=fold) if several_folds else config.split
        return config.but(
            split=split, seed=config.seed + repeat, repeats=1, jobs=1, out=str(Path(config.out or "", name))
        )

    return [[member(fold, repeat) for repeat in range(config.repeats)] for fold in folds]


def _train_member(members: list[Config], command: str, within_study: Loaded | bool, index: int) -> None:
    train_job(members[index], command, within_study)


def train_members(
    groups: list[list[Config]], config: Config, command: str, launcher: Sequence[str], loaded: Loaded
) -> list[list[RunFolder]]:
    members = [member for group in groups for member in group]
    task = partial(_train_member, members, command, loaded if config.jobs == 1 and not launcher else True)
    run_jobs(task, len(members), "Run", config.jobs, launcher, Path(config.out or ""))
    return [[RunFolder(Path(member.out or "")) for member in group] for group in groups]


def gather_study(folder: RunFolder, groups: list[list[RunFolder]]) -> dict[str, Any]:
    runs = [run for group in groups for run in group]
    if failed := [f"  {run.path.name}: {cause}" for run in runs if (cause := failure(run))]:
        raise RunError(
            f"{len(failed)} of {counted(len(runs), 'run')} in {folder.path} failed, so the study has no result:\n"
            + "\n".join(failed[:5])
        )
    metrics = study_metrics([[run.metrics() for run in group] for group in groups])
    metrics["runs"] = [[run.path.name for run in group] for group in groups]
    write_json(folder / METRICS, metrics)
    return metrics


def study_metrics(groups: list[list[dict[str, Any]]]) -> dict[str, Any]:
    metrics = {key: groups[0][0][key] for key in ("format", "engine", "data")} | {"best_epoch": None}
    for part in ("val", "test"):
        metrics[part], metrics[f"{part}_std"] = summarise([[run[part] for run in group] for group in groups])
    return metrics
