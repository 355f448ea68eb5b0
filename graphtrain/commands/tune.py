"""`graphtrain tune`: each fold picks its settings on its own validation graphs, then is scored once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import yaml

from graphtrain.commands.jobs import run_jobs, with_threads
from graphtrain.commands.reporting import write_report
from graphtrain.commands.run import prepare
from graphtrain.commands.search import Search, require_optuna
from graphtrain.commands.train import (
    Loaded,
    Result,
    chosen_folds,
    data_hashes,
    gather_study,
    load,
    member_configs,
    require_same_data,
    train_members,
)
from graphtrain.config import with_settings
from graphtrain.data.splits import Split
from graphtrain.engines.devices import computing
from graphtrain.errors import InputError, RunError
from graphtrain.events import listening
from graphtrain.files import write_text, writing
from graphtrain.models.pretrained import changing_state
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.runs.folder import MODEL, RunFolder, Transcript, new_path
from graphtrain.runs.model_file import save_model
from graphtrain.runs.provenance import provenance
from graphtrain.schema import Config, SearchSpec
from graphtrain.spreadsheet import write_csv
from graphtrain.training.module import GraphClassifier

BEST, TRIALS = "conf/best.yaml", "trials.csv"
_BEST_HEADER = """\
# The settings of the trial with the best validation score. Run them with:
#   graphtrain train --config-dir THIS_FOLDER --config-name best
# With folds, report the search's own metrics.json: these settings have seen other folds' test graphs.
"""


@dataclass(frozen=True)
class Tuned(Result):
    settings: dict[str, Any]


def tune(config: Config, spec: SearchSpec, command: str, launcher: Sequence[str] = (), resuming: bool = False) -> Tuned:
    require_optuna()
    if config.num_devices > 1:
        raise InputError("tune trains each trial in one process. In place of num_devices, use jobs=N.")
    folder = RunFolder(Path(config.out) if config.out else new_path(f"tune_{config.model.name}"))
    if not resuming:
        folder.require_unused()
    transcript = Transcript()
    with listening(transcript):
        data, splits = loaded = load(config)
        if resuming:
            require_same_data(folder, data, splits)
        folds = chosen_folds(config, splits)
        config = config.but(out=str(folder.path))
        config = config if launcher else with_threads(config, config.jobs)
        with computing(config.threads):
            device = prepare(config.but(device="cpu") if launcher else config, data, splits[folds[0]]).engine.device
        record = provenance(config, command, launcher, data_hashes(data, splits), device) | {
            "search": spec.model_dump()
        }
        with folder.working("search", transcript, None if resuming else (config.model_dump(), record)):
            seconds = spec.minutes and 60 * spec.minutes * min(config.jobs, len(folds)) / len(folds)
            searches = {fold: Search(config, spec, folder / f"search_{fold}.db", seconds) for fold in folds}
            for search in searches.values():
                search.forget_interrupted()
            # Folds side by side if there are several, and otherwise trials.
            workers = config.jobs if len(folds) == 1 else 1
            shared = loaded if config.jobs == 1 and not launcher else None
            run_jobs(
                partial(_search, searches, workers, shared),
                len(folds) * workers,
                "Search",
                config.jobs,
                launcher,
                folder.path,
            )
            winners = _winners(folder, searches)

            tuned = {fold: with_settings(config.model_dump(), trial.params) for fold, trial in winners.items()}
            groups = [member_configs(tuned[fold], [fold], len(folds) > 1)[0] for fold in folds]
            runs = train_members(groups, config, command, launcher, loaded)
            metrics = gather_study(folder, runs)

            best = (min if config.monitor == "loss" else max)(folds, key=lambda fold: winners[fold].value)
            _write_config(folder / BEST, tuned[best])
            if spec.refit:
                _refit(folder / MODEL, runs[folds.index(best)][0], loaded, splits[best])
            write_report(folder, runs, data, metrics, list(transcript.warnings))
    return Tuned(folder.path, metrics, winners[best].params)


def _search(searches: dict[int, Search], workers: int, loaded: Loaded | None, index: int) -> None:
    fold = list(searches)[index // workers]
    data, splits = loaded or load(searches[fold].config, checked=False)
    searches[fold].work(data, splits[fold], index % workers, workers)


def _winners(folder: RunFolder, searches: dict[int, Search]) -> dict[int, Any]:
    """Write the table of trials, and return each fold's best."""
    rows, winners = [], {}
    for fold, search in searches.items():
        trials, monitor = search.trials(), search.config.monitor
        for trial in trials:
            outcome = {
                "fold": fold,
                "trial": trial.number,
                "state": trial.state.name.lower(),
                f"val_{monitor}": trial.value,
            }
            settings = {key: None if key not in trial.params else str(trial.params[key]) for key in search.spec.space}
            rows.append(outcome | settings | {name: trial.user_attrs.get(name) for name in ("seconds", "cause")})
        if complete := [trial for trial in trials if trial.state.name == "COMPLETE"]:
            winners[fold] = (min if monitor == "loss" else max)(complete, key=lambda trial: trial.value)
    write_csv(folder / TRIALS, [pl.DataFrame(rows, infer_schema_length=None)])
    if len(winners) < len(searches):
        raise RunError(
            f"In {len(searches) - len(winners)} of {len(searches)} splits, every trial failed. "
            f"{folder / TRIALS} has the causes."
        )
    return winners


def _write_config(path: Path, config: Config) -> None:
    def literal(value: Any) -> Any:
        # Hydra would resolve ${...} in a path or a column's name.
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        return (
            list(map(literal, value))
            if isinstance(value, list)
            else value.replace("${", r"\${")
            if isinstance(value, str)
            else value
        )

    with writing(path):
        path.parent.mkdir(exist_ok=True)
    values = literal(config.but(out=None, threads=None, jobs=1).model_dump())
    write_text(path, _BEST_HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def _refit(path: Path, winner: RunFolder, loaded: Loaded, split: Split) -> None:
    """On all graphs, for as many epochs as the winner needed. Nothing is left to choose an epoch on."""
    config, metrics, data = winner.config(), winner.metrics(), loaded[0]
    config = config.but(
        epochs=metrics["best_epoch"] + 1,
        patience=None,
        schedule="constant" if config.schedule == "plateau" else config.schedule,
    )

    def keep_last(module: GraphClassifier) -> None:
        module.state.best_weights = changing_state(module.network)

    with computing(config.threads):
        run = prepare(config, data, replace(split, train=np.arange(len(data))))
        run.fit(Checkpoint(), keep_last)
    task = replace(run.blueprint.task, thresholds=list(metrics.get("thresholds", {}).values()) or None)
    save_model(path, replace(run.blueprint, task=task), run.engine.network)
