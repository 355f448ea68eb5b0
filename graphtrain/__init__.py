"""Train graph classifiers. The public API is `__all__`; every other module is internal."""

from typing import TYPE_CHECKING, Any

from graphtrain.errors import InputError, RunError
from graphtrain.version import __version__

if TYPE_CHECKING:
    from graphtrain.api import load, train

__all__ = ["InputError", "RunError", "__version__", "load", "train"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `graphtrain --help` does not wait for torch.
    if name in ("load", "train"):
        from graphtrain import api

        return getattr(api, name)
    raise AttributeError(f"module 'graphtrain' has no attribute {name!r}")
