"""`graphtrain predict`: a row for each input graph, a chunk at a time, from model files alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.config import Composer, only_keys
from graphtrain.data.batching import GraphDataset
from graphtrain.data.chunks import PROBLEM, Chunk, named, user_columns
from graphtrain.data.dataset import graph_ids
from graphtrain.data.features import Tally, report_tally
from graphtrain.engines.choice import choose_engine
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.errors import InputError
from graphtrain.events import log, progress
from graphtrain.files import atomic, scratch_folder
from graphtrain.readers.sources import read_objects, read_path
from graphtrain.runs.folder import MODEL, RunFolder
from graphtrain.runs.model_file import Blueprint, load_model
from graphtrain.schema import EvalSpec, ReadOptions
from graphtrain.spreadsheet import write_csv

_KEYS = (
    *(f"dataset.{key}" for key in (*ReadOptions.model_fields, "id")),
    "eval",
    "batch_size",
    "engine",
    "device",
    "threads",
)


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
        config = Composer().compose([], only_keys(changes, _KEYS, "predict"))
        blueprint = self.models[0][0]
        given = {key: value for key, value in config.dataset.read_options() if key in config.dataset.model_fields_set}
        options = blueprint.read_options().but(
            **{"label_file": "" if not blueprint.features.graph_columns else None} | given
        )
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
            self.engines = [
                choose_engine(config.engine, network, b.task, resolve_device(config.device))
                for b, network in self.models
            ]
            done = 0
            for chunk in chunks:
                if done == 0:
                    warn_of_direction(blueprint, chunk)
                remembered = named(user_columns(chunk.table), [blueprint.id_column or ""])
                ids = graph_ids(chunk.table, config.dataset.id or next(iter(remembered), None), done)
                yield self._frame(chunk, ids, evaluation, embeddings, tally)
                done += chunk.table.height
                progress("Predicting", 0, None, f"{done:,} graphs")
        report_tally(tally)

    def _frame(
        self, chunk: Chunk, ids: pl.Series, evaluation: EvalSpec, embeddings: bool, tally: Tally
    ) -> pl.DataFrame:
        status = chunk.table[PROBLEM].clone()
        packed = status.is_null().arg_true().to_numpy()
        refused = self.models[0][0].features.unusable(chunk.graphs)
        status = status.scatter(packed[list(refused)], pl.Series(list(refused.values()), dtype=pl.String))
        rows = np.setdiff1d(np.arange(len(packed)), list(refused)).astype(np.int64)
        probabilities = np.zeros((len(rows), self.task.width))
        pooled = np.zeros((0, getattr(self.models[0][1], "pooled_width", 0) if embeddings else 0), dtype=np.float32)
        for (blueprint, _), engine in zip(self.models, self.engines, strict=True) if len(rows) else ():
            features = blueprint.features
            graphs = GraphDataset(features.prepare(chunk.graphs, None), rows, chunk.table[packed[rows]], features)
            outputs = engine.infer(graphs, np.arange(len(rows)), evaluation, embeddings)
            probabilities += self.task.probabilities(outputs.logits) / len(self.models)
            pooled = pooled if outputs.embeddings is None else outputs.embeddings
            if engine is self.engines[0]:
                tally.update(graphs.tally)
        scored = pl.DataFrame(
            self.task.prediction_columns(probabilities)
            | {f"embedding_{i}": column for i, column in enumerate(pooled.T)}
        )
        # A graph with no score gathers a row of nulls.
        source_rows = pl.Series([None] * len(status), dtype=pl.Int64).scatter(packed[rows], np.arange(len(rows)))
        scored = scored.select(pl.all().gather(source_rows))
        vectors = "^embedding_\\d+$"
        return scored.select(
            ids.alias("id"), pl.exclude(vectors), status.fill_null("ok").alias("status"), pl.col(vectors)
        )


def warn_of_direction(blueprint: Blueprint, chunk: Chunk) -> None:
    is_directed = chunk.is_directed
    was = {True: "directed", False: "undirected"}
    if blueprint.directed != is_directed and (is_directed or chunk.source.directed is False):
        log.warning(
            "The model was trained on %s edges, and these are read as %s. If that is wrong, set dataset.directed=%s",
            *(was[blueprint.directed], was[is_directed], str(blueprint.directed).lower()),
        )


@dataclass(frozen=True)
class Predictions:
    path: Path
    graphs: int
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
