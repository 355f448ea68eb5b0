"""Notes, warnings and progress travel as log records; only the terminal decides how they look."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

log = logging.getLogger("graphtrain")


@dataclass(frozen=True)
class Progress:
    label: str
    done: float
    total: float | None
    detail: str = ""


def progress(label: str, done: float, total: float | None, detail: str = "") -> None:
    log.debug(label, extra={"progress": Progress(label, done, total, detail)})


@contextmanager
def listening(handler: logging.Handler) -> Iterator[None]:
    """Send every record to `handler` for the length of the block."""
    level, propagate = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    # A caller's root logger would print every tick of progress.
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        handler.close()


class _AsPythonWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warnings.warn(record.getMessage(), stacklevel=1)


def notebook_warnings() -> AbstractContextManager[None]:
    """For callers in Python, who get warnings and no other output."""
    return listening(_AsPythonWarning(logging.WARNING))


@contextmanager
def part_of(label: str, index: int, count: int) -> Iterator[None]:
    """Show the progress made inside the block as one of `count` equal parts of a larger task."""

    def rescale(record: logging.LogRecord) -> bool:
        if inner := getattr(record, "progress", None):
            share = inner.done / inner.total if inner.total else 0
            record.progress = Progress(f"{label} {index + 1}/{count}", index + share, count, inner.detail)
        return True

    # The innermost part has to rescale first.
    log.filters.insert(0, rescale)
    try:
        yield
    finally:
        log.removeFilter(rescale)
