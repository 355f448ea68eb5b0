"""Opening the data that a config names, saying what was understood, and splitting it."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace

import numpy as np

from graphtrain.data.chunks import NO_NODES, OF_TYPE, PROBLEM, named, user_columns
from graphtrain.data.dataset import Dataset, problem_lines
from graphtrain.data.features import Features
from graphtrain.data.graphs import Columns
from graphtrain.data.images import ImageInput
from graphtrain.data.inspection import class_counts
from graphtrain.data.links import Links, joined_types
from graphtrain.data.splits import Split, make_splits
from graphtrain.data.texts import TextInput
from graphtrain.errors import InputError, counted, listing, suggest
from graphtrain.events import log
from graphtrain.models.pretrained import Backbone
from graphtrain.readers.sources import open_source
from graphtrain.readers.split_files import read_splits
from graphtrain.schema import Config, ModelSpec

_FEW_VALUES = 20


def open_data(config: Config) -> Dataset:
    spec = config.dataset
    if spec.test_path and not spec.path:
        raise InputError("dataset.test_path needs dataset.path, which names the training data.")
    name, store = open_source(spec, node_ids=config.task == "link")
    data = Dataset.of(store, name, spec, config.task, config.split.column)
    known = [*data.graphs.node.names, *data.graphs.edge.names, *user_columns(data.table), *data.source.ignored]
    known += filter(None, (spec.node_type, spec.edge_type))
    for key, names in (("categorical", spec.categorical), ("ignore", spec.ignore)):
        for column in names:
            if not named(known, [column]):
                raise InputError(
                    f"dataset.{key} names the column '{column}', which the data lacks. {suggest(column, known)}"
                )
    return data


def split_data(data: Dataset, config: Config) -> list[Split]:
    """Every fold, whichever of them split.fold picks."""
    spec = config.split
    if spec.method in ("file", "column") and config.dataset.test_path:
        raise InputError(f"split={spec.method} and dataset.test_path both say which graphs are for testing. Keep one.")
    splits = read_splits(data, spec) if spec.method == "file" else make_splits(data, spec)
    if spec.fold is not None and spec.fold >= len(splits):
        raise InputError(
            f"split.fold={spec.fold} does not exist: this split has {counted(len(splits), 'fold')}, counted from 0."
        )
    return splits


def fit_features(config: Config, data: Dataset, train: np.ndarray) -> Features:
    spec, link = config.dataset, config.link
    features = Features.fit(data, train, config.model, config.features.continuous, spec)
    if data.task.of_pairs:
        joinable = joined_types(block for _, block in data.graphs.blocks(data.rows[train]))
        if joinable:
            log.info("Pairs: only of types that training graphs join: %s", listing(map(" to ".join, joinable), 6))
        is_directed = data.store.content.is_directed
        # With the split's seed, so that models are scored on the same pairs.
        links = Links(link.hidden_share, link.negatives, config.split.seed, is_directed, link.pair_features, joinable)
        features = replace(features, links=links)
    if spec.text:
        text = TextInput.fit(spec.text, data.column(spec.text, "dataset.text").gather(train), config.text)
        features = replace(features, text=text)
        if not (text.backbone or text.words):
            log.warning("No word of %s occurs in two training texts, so there is nothing to learn from it", spec.text)
        log.info("Text: %s, through %s", spec.text, _encoder(text.backbone, f" on {counted(len(text.words), 'word')}"))
    if spec.image:
        image = ImageInput.of(spec.image, config.image)
        features = replace(features, image=image)
        log.info(
            "Image: %s, at %d by %d pixels, through %s", spec.image, image.size, image.size, _encoder(image.backbone)
        )
    return features


def _encoder(backbone: Backbone | None, detail: str = "") -> str:
    if backbone is None:
        return f"a small encoder trained from scratch{detail}"
    return f"{backbone.name}, {'fine-tuned' if backbone.finetune else 'frozen'}"


def describe(data: Dataset, model: ModelSpec) -> None:
    counts, content, task = data.counts(), data.store.content, data.task
    direction = {True: "directed", False: "undirected, each counted both ways", None: "as listed"}[data.source.directed]
    log.info(
        "Data: %s (%s): %s, %s, %s (%s)",
        *(
            data.name,
            data.source.format,
            *(counted(counts[f"{noun}s"], noun) for noun in ("graph", "node", "edge")),
            direction,
        ),
    )
    if task.of_pairs:
        log.info("Task: links, so no label is read")
    elif task.multilabel:
        log.info(
            "Label: %s (multilabel, %s)",
            listing(task.labels, 4),
            counted(int((data.targets < 0).sum()), "missing cell"),
        )
    else:
        positive = f", positive class {task.classes[task.positive]}" if task.kind == "binary" else ""
        classes = listing((f"{name}: {count:,}" for name, count in class_counts(data).items()), 6)
        log.info("Label: %s (%s%s): %s", task.labels[0], task.kind, positive, classes)
    log.info("Node features: %s", _features(data.graphs.node) or "none, so the degree is encoded")
    if data.graphs.edge.names:
        log.info(
            "Edge features: %s%s",
            _features(data.graphs.edge),
            f"; the weight is {data.source.weight}" if data.source.weight else "",
        )
    for note in data.source.notes:
        log.info("%s", note)
    if hinted := [
        name
        for columns in (data.graphs.node, data.graphs.edge)
        for name in _few_integers(columns)
        if name != data.source.weight and OF_TYPE not in name
    ]:
        names = ",".join(dict.fromkeys(re.sub(r"\[\d+\]$", "", name) for name in hinted))
        log.info(
            "Integers with few values are read as numbers. If they are categories, set dataset.categorical=[%s]", names
        )
    spellings = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in task.classes]
    if alike := [name for name, plain in zip(task.classes, spellings, strict=True) if spellings.count(plain) > 1]:
        log.warning("Classes that differ only in spelling are kept apart: %s", listing(alike))
    if not counts["edges"]:
        log.warning("No graph has an edge. If some should, the file of edges is empty")
    if content.merged_edges:
        log.info("Merged %s", counted(content.merged_edges, "repeated edge"))
    # model=hetero adds the reverse relations itself.
    if content.one_way_edges and model.name != "hetero":
        log.warning(
            "One-way edges: %s listed without the reverse, so messages pass in one direction only. If the graphs are "
            "undirected, set dataset.directed=false; if not, dataset.directed=true",
            f"{content.one_way_edges:,}",
        )
    empty = data.skipped[PROBLEM] == NO_NODES
    if empty.any():
        log.warning("Dropped %s with no nodes", counted(int(empty.sum()), "graph"))
    if not empty.all():
        log.warning(
            "Skipped %s, such as %s",
            counted(int((~empty).sum()), "invalid graph"),
            problem_lines(data.skipped.filter(~empty)[:1]).strip(),
        )


def _features(columns: Columns) -> str:
    def grouped(names: list[str]) -> str:
        sizes = Counter(re.sub(r"\[\d+\]$", "", name) for name in names)
        return listing(name if size == 1 else f"{name} x{size}" for name, size in sizes.items())

    kinds = (("numbers", columns.number_names), ("categories", list(columns.categories)))
    return "; ".join(f"{grouped(names)} ({kind})" for kind, names in kinds if names)


def _few_integers(columns: Columns) -> list[str]:
    found = []
    for name in columns.number_names[:100]:
        values = np.unique(columns.number(name)[:100_000])
        values = values[~np.isnan(values)]
        if 2 < len(values) <= _FEW_VALUES and (values % 1 == 0).all():
            found.append(name)
    return found
