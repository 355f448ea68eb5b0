"""The Python API."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from graphtrain.commands.predict import Predictor
from graphtrain.config import Composer
from graphtrain.errors import InputError
from graphtrain.events import notebook_warnings
from graphtrain.presets import GROUPS
from graphtrain.readers.sources import store_objects

if TYPE_CHECKING:
    import pandas

    from graphtrain.commands.train import Result


def train(
    graphs: Any = None,
    *,
    overrides: dict[str, Any] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Result":
    """Train a classifier, and return the run with its `path` and `metrics`.

    `graphs` is a path, the name of a data set, a PyG dataset, or a list of Data, HeteroData or
    NetworkX graphs. Top-level keys are arguments (`model="gin"`, `epochs=50`), and dotted keys go in
    `overrides={"model.hidden": 128}`. Wrong input raises InputError.
    """
    from graphtrain.commands import train as command

    composer = Composer(None if config_dir is None else Path(config_dir))
    changes = settings | (overrides or {})
    call = f"graphtrain.train({graphs if isinstance(graphs, str | os.PathLike) else ...!r}, overrides={changes!r})"
    is_object = graphs is not None and not isinstance(graphs, str | os.PathLike)
    if (
        isinstance(graphs, str)
        and graphs.lower().replace("-", "_") in composer.choices("dataset")
        and not Path(graphs).exists()
    ):
        changes["dataset"] = graphs.lower().replace("-", "_")
    elif graphs is not None and not is_object:
        changes["dataset.path"] = os.fspath(graphs)
    groups = [f"{group}={changes.pop(group) or 'null'}" for group in GROUPS if group in changes]
    config = composer.compose(groups, changes)
    with notebook_warnings():
        if is_object:
            if config.dataset.test_path:
                raise InputError(
                    "dataset.test_path goes with a path. For graphs in memory, give each a split attribute and use "
                    "split='column'."
                )
            # The run then names the store, so that it can be evaluated and resumed like any other.
            store = store_objects(graphs, config.dataset.read_options(), node_ids=config.task == "link")
            config = config.but(dataset=config.dataset.but(name="graphs", path=str(store.folder), format="packed"))
        return command.train(config, call)


class Model:
    """A trained model, or all the models of a study."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(
        self, graphs: Any, *, embeddings: bool = False, overrides: dict[str, Any] | None = None
    ) -> "pandas.DataFrame":
        """The rows and columns that `graphtrain predict` writes."""
        import pandas

        with notebook_warnings():
            frame = pl.concat(self._predictor.frames(graphs, overrides or {}, embeddings))
        return pandas.DataFrame({column.name: column.to_numpy() for column in frame})


def load(path: str | os.PathLike[str], *, trust_code: bool = False) -> Model:
    """Open a run, a study or a model file. `trust_code` lets it import a class of your own."""
    return Model(Predictor(Path(path).expanduser(), trust_code))
