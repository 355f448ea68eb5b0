"""`graphtrain predict`: a row for each input graph or missing link, a chunk at a time, from model files alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.commands.missing_links import missing_links
from graphtrain.config import Composer, only_keys
from graphtrain.data.batching import GraphDataset
from graphtrain.data.chunks import EDGE_TYPE, HETERO_DATA, NODE_TYPE, PROBLEM, Chunk, find_column, named, user_columns
from graphtrain.data.dataset import graph_ids
from graphtrain.data.encoder import Tally
from graphtrain.data.features import Features, report_tally
from graphtrain.data.images import with_images_checked
from graphtrain.engines.base import Engine
from graphtrain.engines.choice import choose_engine
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.errors import InputError, listing
from graphtrain.events import log, progress
from graphtrain.files import atomic, scratch_folder
from graphtrain.readers.sources import read_objects, read_path
from graphtrain.runs.folder import MODEL, RunFolder
from graphtrain.runs.model_file import Blueprint, load_model
from graphtrain.schema import DatasetSpec, EvalSpec, ReadOptions
from graphtrain.spreadsheet import write_csv

_KEYS = (
    *(f"dataset.{key}" for key in (*ReadOptions.model_fields, "id", "text", "image")),
    "link.top_k",
    "eval",
    "batch_size",
    "engine",
    "device",
    "threads",
)
# In these, a field that is empty in every graph leaves no trace.
_WITHOUT_HEADER = ("JSON Lines", "Parquet", "SDF", "PyG", HETERO_DATA, "NetworkX")


class Predictor:
    """One model, or the models of a study, whose probabilities are averaged."""

    def __init__(self, path: Path, trust_code: bool = False) -> None:
        self.path = path
        if path.is_file() or (path / MODEL).is_file():
            files = [path if path.is_file() else path / MODEL]
        else:
            files = [run / MODEL for group in RunFolder.open(path).folds() for run in group]
        self.models = [load_model(file, trust_code) for file in files]
        self.task = self.models[0][0].task
        if self.task.thresholds:
            self.task = replace(
                self.task, thresholds=np.mean([b.task.thresholds or [] for b, _ in self.models], axis=0).tolist()
            )

    def frames(self, source: Any, changes: dict[str, Any], embeddings: bool) -> Iterator[pl.DataFrame]:
        """`source` is a path or graphs; `changes` are dotted keys."""
        if embeddings and len(self.models) > 1:
            raise InputError(
                "The models of a study do not share an embedding space. "
                f"For embeddings, name one run inside {self.path}."
            )
        if embeddings and self.task.of_pairs:
            raise InputError("A model of links has no vector for a whole graph. Leave out --embeddings.")
        config = Composer().compose([], only_keys(changes, _KEYS, "predict"))
        features = [b.features.with_columns(config.dataset.text, config.dataset.image) for b, _ in self.models]
        blueprint = self.models[0][0]
        keys = stated(config.dataset, changes)
        given = {key: value for key, value in config.dataset.read_options() if key in keys}
        options = blueprint.read_options().but(**{"label_file": None if blueprint.features.reads_table else ""} | given)
        chunks = (
            read_path(Path(source).expanduser(), options)
            if isinstance(source, str | Path)
            else read_objects(source, options)
        )
        evaluation = config.eval.but(
            batch_size=config.eval.batch_size or (None if config.batch_size == "auto" else config.batch_size)
        )
        tally: Tally = Counter()
        with computing(config.threads):
            engines = [
                choose_engine(config.engine, network, b.task, resolve_device(config.device))
                for b, network in self.models
            ]
            done = 0
            for chunk in chunks:
                if done == 0:
                    warn_of_direction(blueprint, chunk)
                remembered = named(user_columns(chunk.table), [blueprint.id_column or ""])
                ids = graph_ids(chunk.table, config.dataset.id or next(iter(remembered), None), done)
                chunk = _with_side_columns(chunk, features[0])
                status = _problems(chunk, features[0])
                models = list(zip(engines, _datasets(chunk, status, features), strict=False))
                tally.update(models[0][1].tally if models else {})
                if self.task.of_pairs:
                    links = missing_links(models, config.link.top_k, evaluation.batch_size or 32)
                    tally["no link", "graph"] += status.null_count() - links["graph"].n_unique()
                    yield _link_rows(chunk, links, ids, status)
                else:
                    yield self._graph_rows(models, ids, status, evaluation, embeddings)
                done += chunk.table.height
                progress("Predicting", 0, None, f"{done:,} graphs")
        report_tally(tally)

    def _graph_rows(
        self,
        models: list[tuple[Engine, GraphDataset]],
        ids: pl.Series,
        status: pl.Series,
        evaluation: EvalSpec,
        embeddings: bool,
    ) -> pl.DataFrame:
        rows = np.arange(status.null_count())
        probabilities = np.zeros((len(rows), self.task.width))
        pooled = np.zeros((0, getattr(self.models[0][1], "pooled_width", 0) if embeddings else 0), dtype=np.float32)
        for engine, graphs in models:
            outputs = engine.infer(graphs, rows, evaluation, embeddings)
            probabilities += self.task.probabilities(outputs.logits) / len(models)
            pooled = pooled if outputs.embeddings is None else outputs.embeddings
        scored = pl.DataFrame(
            self.task.prediction_columns(probabilities)
            | {f"embedding_{i}": column for i, column in enumerate(pooled.T)}
        )
        # A graph with no score gathers a row of nulls.
        source_rows = pl.Series([None] * len(status), dtype=pl.Int64).scatter(status.is_null().arg_true(), rows)
        scored = scored.select(pl.all().gather(source_rows))
        vectors = "^embedding_\\d+$"
        return scored.select(
            ids.alias("id"), pl.exclude(vectors), status.fill_null("ok").alias("status"), pl.col(vectors)
        )


def _with_side_columns(chunk: Chunk, features: Features) -> Chunk:
    table, columns = chunk.table, user_columns(chunk.table)
    for name, side in (("text", features.text), ("image", features.image)):
        if side is None or named(columns, [side.column]):
            continue
        if chunk.source.format not in _WITHOUT_HEADER:
            raise InputError(
                f"The model takes each graph's {name} from the column '{side.column}', but the input's columns are: "
                f"{listing(columns)}. Name another with dataset.{name}, or a table that has it with dataset.label_file."
            )
        log.warning(
            "No %s in some or all of the input: if its field is not '%s', set dataset.%s", name, side.column, name
        )
        table = table.with_columns(pl.lit(None, pl.String).alias(side.column))
    return replace(chunk, table=table)


def _problems(chunk: Chunk, features: Features) -> pl.Series:
    """For each input graph, why the model cannot take it, or null."""
    table = chunk.table
    if features.image:
        table = with_images_checked(table, find_column(features.image.column, user_columns(table), "dataset.image"))
    packed, refused = chunk.table[PROBLEM].is_null().arg_true().to_numpy(), features.unusable(chunk.graphs)
    return table[PROBLEM].clone().scatter(packed[list(refused)], pl.Series(list(refused.values()), dtype=pl.String))


def _datasets(chunk: Chunk, status: pl.Series, features: list[Features]) -> list[GraphDataset]:
    """The usable graphs as each model reads them; none if there are no such graphs."""
    rows = np.flatnonzero(status.filter(chunk.table[PROBLEM].is_null()).is_null().to_numpy())
    table = chunk.table.filter(status.is_null())
    return [GraphDataset(own.prepare(chunk.graphs, None), rows, table, own) for own in features if len(rows)]


def _link_rows(chunk: Chunk, links: pl.DataFrame, ids: pl.Series, status: pl.Series) -> pl.DataFrame:
    """In the order of the input, with one row for each graph that could not be read."""
    links = links.with_columns(
        status.is_null().arg_true().gather(links["graph"]).alias("graph"),
        *(chunk.ids_of_nodes(links[end].to_numpy()).alias(end) for end in ("source", "target")),
    )
    rows = pl.concat([links, status.is_not_null().arg_true().to_frame("graph")], how="diagonal").sort(
        "graph", maintain_order=True
    )
    return rows.select(
        ids.gather(rows["graph"]).alias("id"),
        "source",
        "target",
        "p_link",
        status.fill_null("ok").gather(rows["graph"]).alias("status"),
    )


def stated(spec: DatasetSpec, changes: dict[str, Any]) -> set[str]:
    """The keys that take the place of what a model remembers. conf/config.yaml always sets those of the types."""
    return spec.model_fields_set - {key for key in (NODE_TYPE, EDGE_TYPE) if f"dataset.{key}" not in changes}


def warn_of_direction(blueprint: Blueprint, chunk: Chunk) -> None:
    is_directed = chunk.is_directed
    was = {True: "directed", False: "undirected"}
    if blueprint.directed != is_directed and (is_directed or chunk.source.directed is False):
        remedy = f"set dataset.directed={str(blueprint.directed).lower()}"
        if chunk.source.format == HETERO_DATA:
            remedy = "transform them as the training graphs were, as with ToUndirected"
        log.warning(
            "The model was trained on %s edges, and these are read as %s. If that is wrong, %s",
            *(was[blueprint.directed], was[is_directed], remedy),
        )


@dataclass(frozen=True)
class Predictions:
    path: Path
    rows: int
    unscored: int


def predict(
    model: Path, source: Path, out: Path, changes: dict[str, Any], embeddings: bool, trust_code: bool
) -> Predictions:
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out {out} must end in .csv or .parquet.")
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out {out} is the input itself. Choose another file.")
    if not out.parent.is_dir():
        raise InputError(f"The folder of --out {out} does not exist.")
    counts = Counter[bool]()

    def counting(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for frame in frames:
            counts.update((frame["status"] == "ok").to_list())
            yield frame

    frames = counting(Predictor(model, trust_code).frames(source, changes, embeddings))
    if out.suffix.lower() == ".csv":
        write_csv(out, frames)
    else:
        _write_parquet(out, frames)
    return Predictions(out, counts.total(), counts[False])


def _write_parquet(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    """Through files, since polars cannot append to Parquet."""
    with scratch_folder() as scratch, atomic(path) as staged:
        pieces: list[Path] = []
        for frame in frames:
            pieces.append(scratch / f"{len(pieces)}.parquet")
            frame.write_parquet(pieces[-1])
        pl.scan_parquet(pieces, glob=False).sink_parquet(staged)
