"""`graphtrain evaluate`: score a saved model again, on its own splits or on a whole other set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtrain.commands.loading import describe, open_data
from graphtrain.commands.predict import stated, warn_of_direction
from graphtrain.commands.results import saved_split
from graphtrain.commands.resume import check_trust
from graphtrain.commands.scoring import score
from graphtrain.commands.train import study_metrics
from graphtrain.config import Composer, only_keys, settings, with_settings
from graphtrain.data.batching import GraphDataset
from graphtrain.data.chunks import named, user_columns
from graphtrain.data.dataset import Dataset
from graphtrain.engines.choice import choose_engine
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.errors import InputError
from graphtrain.readers.sources import open_source
from graphtrain.runs.folder import MODEL, RunFolder
from graphtrain.runs.model_file import Blueprint, load_model
from graphtrain.schema import Config

_KEYS = ("dataset", "eval", "batch_size", "engine", "device", "threads")


def evaluate(path: Path, arguments: Sequence[str], trust_code: bool) -> dict[str, Any]:
    folder = RunFolder.open(path)
    groups = folder.folds()
    changes = only_keys(settings(arguments), _KEYS, "evaluate")
    if any(changes.get(key, "") is None for key in ("dataset.text", "dataset.image")):
        raise InputError("A model cannot be scored without its text or image. Train one without, and use `compare`.")
    if "batch_size" in changes:
        changes.setdefault("eval.batch_size", changes.pop("batch_size"))
    config = with_settings(folder.values(), {key: value for key, value in changes.items() if key != "dataset"})
    check_trust(config, folder, trust_code)
    is_external = bool(changes.keys() & {"dataset", "dataset.path", "dataset.name"})
    if is_external:
        data = _external_data(
            [a for a in arguments if a.lstrip("+").startswith("dataset")],
            config,
            load_model(groups[0][0] / MODEL, trust_code)[0],
        )
    else:
        data = open_data(config)
        if not data.hashes.items() <= folder.provenance().items():
            raise InputError(
                f"{data.name} has changed since {folder.path} was trained. "
                "Restore it, or score it as a whole with dataset.path=PATH."
            )
    with computing(config.threads):
        scores = [[_score(run, config, data, is_external, trust_code) for run in group] for group in groups]
    return scores[0][0] if folder.kind == "run" else study_metrics(scores) | {"runs": folder.metrics()["runs"]}


def _external_data(arguments: list[str], config: Config, blueprint: Blueprint) -> Dataset:
    """The new data, read as the training data was unless the arguments say otherwise."""
    spec = Composer().compose(arguments).dataset
    remembered = blueprint.read_options()
    given = stated(spec, settings(arguments))
    spec = spec.but(**{key: value for key, value in remembered if key not in given})
    name, store = open_source(spec, node_ids=blueprint.task.of_pairs)
    columns = user_columns(store.content.table)
    if not spec.label and len(named(columns, blueprint.task.labels)) == len(blueprint.task.labels):
        spec = spec.but(label=blueprint.task.labels)
    if "on_invalid" not in spec.model_fields_set:
        spec = spec.but(on_invalid=config.dataset.on_invalid)
    spec = spec.but(
        graph_features=blueprint.features.graph_columns, text=config.dataset.text, image=config.dataset.image
    )
    data = Dataset.of(store, name, spec, blueprint.task)
    describe(data, config.model)
    warn_of_direction(blueprint, data.store.content)
    return data


def _score(run: RunFolder, config: Config, data: Dataset, is_external: bool, trust_code: bool) -> dict[str, Any]:
    blueprint, network = load_model(run / MODEL, trust_code)
    task, graphs = (
        blueprint.task,
        GraphDataset.of(data, blueprint.features.with_columns(config.dataset.text, config.dataset.image)),
    )
    engine = choose_engine(config.engine, network, task, resolve_device(config.device))
    if is_external:
        parts = {"test": np.arange(len(data))}
    else:
        split = saved_split(run, data)
        parts = {"val": split.val, "test": split.test}
    saved = run.metrics()
    metrics = saved | {"engine": engine.name, "data": data.counts(), "val": dict.fromkeys(saved["val"])}
    for part, indices in parts.items():
        if not len(graphs.targets_of(indices)):
            raise InputError(
                f"No graph of {data.name} has both an edge to hide and a pair of nodes that no edge joins."
            )
        scored = score(task, data, graphs, part, indices, engine.infer(graphs, indices, config.eval).logits)
        metrics[part] = scored.metrics
    if task.multilabel:
        metrics["test_by_task"] = scored.by_task
    return metrics
