"""`graphtrain compare`: runs beside baselines on the same splits, with paired tests."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from graphtrain.baselines import Baselines
from graphtrain.commands.loading import open_data
from graphtrain.commands.results import Results, sample_of
from graphtrain.commands.resume import check_trust
from graphtrain.errors import InputError, suggest
from graphtrain.events import log, progress
from graphtrain.files import read_json, writing
from graphtrain.report.comparison import Comparison, Entry, Pair, write_comparison
from graphtrain.runs.folder import SPLIT, RunFolder, new_path
from graphtrain.schema import METRICS, Config, ModelSpec
from graphtrain.statistics import Sample, bootstrap_test, corrected_t_test, headline_metric, holm

# Keys that cannot change a score.
_INCIDENTAL = ("out", "jobs", "threads", "logger", "eval", "dataset", "split")


def compare(paths: Sequence[Path], out: Path | None, metric: str | None, trust_code: bool) -> tuple[Comparison, Path]:
    if metric not in (None, *METRICS[1:]):
        raise InputError(f"--metric {metric} is not valid. {suggest(metric, METRICS[1:])}")
    folders = list(dict.fromkeys(folder for path in paths for folder in _contestants(RunFolder.open(path))))
    if not folders:
        raise InputError("There is no finished run to compare.")
    _require_alike(folders)
    configs = [folder.config() for folder in folders]
    # Only the data is opened here, never a model's class.
    check_trust(configs[0].but(model=ModelSpec()), folders[0], trust_code)
    data = open_data(configs[0])
    if not data.hashes.items() <= folders[0].provenance().items():
        raise InputError(f"{data.name} has changed since the runs were trained, and the baselines need it. Restore it.")
    metric = metric or headline_metric(data.task, data.targets)

    contest: list[tuple[str, str, Sample, float]] = []
    for name, folder, config in zip(_names(folders, configs), folders, configs, strict=True):
        results = Results.of(folder.folds(), data)
        sample = sample_of(data, metric, results, results.predicted)
        if np.isnan(sample.scores()).any():
            raise InputError(f"{metric} is undefined on a test split that has one class. Choose another with --metric.")
        seconds = float(np.mean([history["epoch_seconds"].to_numpy().sum() for history in results.histories]))
        contest.append((name, "model" if config.model.name == "mlp" else "GNN", sample, seconds))

    splits = results.splits
    baselines = Baselines(data, metric, any(config.features.continuous for config in configs), configs[0].dataset)
    methods = {
        "majority class": baselines.majority(splits),
        "structure-blind": baselines.structure_blind(splits),
        "Weisfeiler-Lehman": baselines.weisfeiler_lehman(splits),
    }
    for name, answers in (
        {"common neighbours": results.common_neighbours()} if data.task.of_pairs else methods
    ).items():
        start, folds = time.perf_counter(), []
        progress(f"Baseline: {name}", 0, len(splits))
        for predicted in answers:
            folds.append([predicted])
            progress(f"Baseline: {name}", len(folds), len(splits))
        contest.append(
            (name, "baseline", sample_of(data, metric, results, folds), (time.perf_counter() - start) / len(splits))
        )

    contest.sort(key=lambda row: -row[2].scores().mean())
    entries = [_entry(*row) for row in contest]
    samples = [sample for _, _, sample, _ in contest]
    comparison = Comparison(Path(data.name).name, metric, len(samples[0].folds), entries, _pairs(entries, samples))
    out = out or new_path("compare")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    write_comparison(out, comparison)
    return comparison, out.absolute()


def _contestants(folder: RunFolder) -> list[RunFolder]:
    if folder.kind != "sweep":
        return [folder]
    jobs = [RunFolder(folder / str(index)) for index in range(len(folder.values()["jobs"]))]
    for job in jobs:
        if not job.is_finished:
            log.warning("%s did not finish, and is left out", job.path)
    return [job for job in jobs if job.is_finished]


def _require_alike(folders: list[RunFolder]) -> None:
    def splits(folder: RunFolder) -> list[Any]:
        return [read_json(group[0] / SPLIT) for group in folder.folds()]

    images = {(folder.config().dataset.image, folder.provenance().get("image_hash")) for folder in folders}
    if len(images) > len(dict(images)):
        raise InputError("The images changed between these runs, so their scores cannot be compared.")
    first, expected = folders[0], splits(folders[0])
    for other in folders[1:]:
        if (
            other.provenance()["data_hash"] != first.provenance()["data_hash"]
            or other.config().dataset.positive != first.config().dataset.positive
        ):
            raise InputError(
                f"{first.path} and {other.path} used different data, so their scores cannot be compared. "
                "Train them with the same dataset keys."
            )
        if _pair_settings(other.config()) != _pair_settings(first.config()):
            raise InputError(
                f"{first.path} and {other.path} were not scored on the same pairs of nodes. "
                "Train them with the same task, link.hidden_share, link.negatives and split.seed."
            )
        if splits(other) != expected:
            raise InputError(
                f"{first.path} and {other.path} used different splits, so their scores cannot be paired. "
                "Train them with the same split keys."
            )


def _pair_settings(config: Config) -> tuple[float, int, int] | None:
    return (config.link.hidden_share, config.link.negatives, config.split.seed) if config.task == "link" else None


def _names(folders: list[RunFolder], configs: list[Config]) -> list[str]:
    """The model, with what tells it from other entries of the same model."""

    def flat(config: Config) -> dict[str, Any]:
        values = {key: value for key, value in config.model_dump().items() if key not in _INCIDENTAL} | {
            "pool": config.pool.name,
            "dataset.text": config.dataset.text,
            "dataset.image": config.dataset.image,
        }
        nested = {
            f"{key}.{name}": item
            for key, value in values.items()
            if isinstance(value, dict)
            for name, item in value.items()
        }
        return {key: value for key, value in values.items() if not isinstance(value, dict)} | nested

    names = []
    for folder, config in zip(folders, configs, strict=True):
        namesakes = [flat(other) for other in configs if other.model.name == config.model.name]
        differing = [
            f"{key}={'null' if value is None else value}"
            for key, value in flat(config).items()
            if any(other[key] != value for other in namesakes)
        ]
        telling = differing if len(differing) <= 3 else [f"({folder.path.name})"]
        names.append(" ".join([config.model.name, *["tuned"] * (folder.kind == "search"), *telling]))
    uses = Counter(names)
    return [
        name if uses[name] == 1 else f"{name} ({folder.path.parent.name}/{folder.path.name})"
        for name, folder in zip(names, folders, strict=True)
    ]


def _entry(name: str, kind: str, sample: Sample, seconds: float) -> Entry:
    scores = sample.scores()
    return Entry(name, kind, float(scores.mean()), float(scores.std(ddof=1)) if len(scores) > 1 else None, seconds)


def _pairs(entries: list[Entry], samples: list[Sample]) -> list[Pair]:
    """Every pair is corrected for, since the leader was itself picked by its test score."""
    pairs = list(combinations(range(len(entries)), 2))
    if len(samples[0].folds) > 1:
        scores = [sample.scores() for sample in samples]
        p_values = [corrected_t_test(scores[i] - scores[j], samples[0].test_ratio) for i, j in pairs]
    else:
        # Enough for the least p-value to pass Holm's strictest step.
        scores = [sample.resampled(stream, max(2000, 100 * len(pairs))) for stream, sample in enumerate(samples)]
        p_values = [bootstrap_test(scores[i] - scores[j]) for i, j in pairs]
    return [
        Pair(entries[i].name, entries[j].name, entries[i].mean - entries[j].mean, p, corrected)
        for (i, j), p, corrected in zip(pairs, p_values, holm(p_values), strict=True)
    ]
