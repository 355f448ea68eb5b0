"""The folder of a run, a study or a sweep: its files, its state and its lock."""

import logging
import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from graphtrain.errors import InputError, RunError, Terminated, listing
from graphtrain.files import check_format, read_json, write_json, write_text, writing
from graphtrain.schema import Config, check

RUN_FORMAT = 1
CONFIG, PROVENANCE, STATUS, SPLIT = "config.yaml", "provenance.json", "status.json", "split.json"
HISTORY, METRICS, PREDICTIONS, MODEL = ("history.csv", "metrics.json", "predictions.csv", "model.safetensors")
GRAPH_SCORES = "graph_scores.csv"
CHECKPOINT, LOG, REPORT, SUMMARY = ("checkpoints/last.safetensors", "train.log", "report.html", "summary.csv")
# config.yaml is written last of the first files, so a folder without these holds no work.
_NEVER_OVERWRITTEN = (CONFIG, SPLIT, HISTORY, METRICS, PREDICTIONS, MODEL, CHECKPOINT, REPORT, SUMMARY)


def new_path(name: str) -> Path:
    """The random end keeps runs that start in the same second apart."""
    safe = "".join(c if c.isalnum() or c in "-_" else "_" for c in name)[:40]
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{safe}_{secrets.token_hex(2)}").absolute()


class Transcript(logging.Handler):
    """Collects a run's log from before its folder exists, then appends to train.log."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.warnings: dict[str, None] = {}
        self.path: Path | None = None
        self._unwritten = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.warnings[record.getMessage()] = None
        self._unwritten += self.format(record) + "\n"
        self.flush()

    def flush(self) -> None:
        # A full disk is reported by the next file that matters.
        if self.path and self._unwritten:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(self._unwritten)
                self._unwritten = ""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path | str) -> Self:
        folder = cls(Path(path).expanduser().absolute())
        if not folder.path.exists():
            raise InputError(f"{path} does not exist. Name a folder that `graphtrain train` wrote.")
        if not folder.is_started or not (folder / STATUS).is_file():
            raise InputError(
                f"{path} is not a run: it lacks {CONFIG} or {STATUS}. Name a folder that `graphtrain train` wrote."
            )
        folder.status()
        return folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def is_started(self) -> bool:
        return (self / CONFIG).is_file()

    @property
    def is_finished(self) -> bool:
        return (self / STATUS).is_file() and self.status()["state"] == "finished"

    @property
    def kind(self) -> str:
        """run, study, sweep or search."""
        return self.status()["kind"]

    def status(self) -> dict[str, Any]:
        status = read_json(self / STATUS)
        check_format(status.get("format") if isinstance(status, dict) else None, RUN_FORMAT, self / STATUS)
        return status

    def set_status(self, kind: str, state: str, cause: str | None = None) -> None:
        write_json(self / STATUS, {"format": RUN_FORMAT, "kind": kind, "state": state, "cause": cause})

    def values(self) -> dict[str, Any]:
        """config.yaml as plain data: nothing in it is resolved or built."""
        try:
            values = yaml.safe_load((self / CONFIG).read_bytes())
        except yaml.YAMLError as error:
            raise InputError(f"{self / CONFIG} is damaged: {error}") from error
        if not isinstance(values, dict):
            raise InputError(f"{self / CONFIG} is damaged: it holds no keys.")
        return values

    def config(self) -> Config:
        return check(self.values() | {"out": str(self.path)})

    def provenance(self) -> dict[str, Any]:
        return read_json(self / PROVENANCE)

    def metrics(self) -> dict[str, Any]:
        self.require_finished()
        return read_json(self / METRICS)

    def require_finished(self) -> None:
        status = self.status()
        if status["state"] != "finished":
            cause = f" ({status['cause']})" if status.get("cause") else ""
            raise InputError(f"{self.path} is {status['state']}{cause}. Finish it with: graphtrain resume {self.path}")

    def folds(self) -> list[list["RunFolder"]]:
        """The runs of a finished run or study: a list of repeats for each fold."""
        if self.kind == "sweep":
            raise InputError(
                f"{self.path} is a sweep. Name one of its jobs, such as {self / '0'}; {SUMMARY} ranks them."
            )
        self.require_finished()
        if self.kind == "run":
            return [[self]]
        return [[RunFolder.open(self / name) for name in names] for names in self.metrics()["runs"]]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock ends with the process that holds it, however that ends."""
        lock = FileLock(self / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"{self.path} is still being written by a live process. Wait for it, or stop it."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another folder with out=PATH."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def require_unused(self) -> None:
        if held := [name for name in _NEVER_OVERWRITTEN if (self / name).exists()]:
            raise InputError(
                f"{self.path} already holds a run ({listing(held, 3)}), and is never overwritten. "
                f"Choose another folder with out=PATH, or finish it with `graphtrain resume`."
            )

    @contextmanager
    def working(
        self, kind: str, transcript: Transcript, beginning: tuple[dict[str, Any], dict[str, Any]] | None
    ) -> Iterator[None]:
        """Hold the folder and record how the block ends. A new one begins with (config, provenance)."""
        with self.locked():
            if beginning is not None:
                self.require_unused()
            with writing(self.path):
                for leftover in (*self.path.glob(".*.part"), *self.path.glob("checkpoints/.*.part")):
                    leftover.unlink()
            transcript.path = self / LOG
            try:
                self.set_status(kind, "running")
                if beginning is not None:
                    write_json(self / PROVENANCE, beginning[1])
                    write_text(self / CONFIG, yaml.safe_dump(beginning[0], sort_keys=False, allow_unicode=True))
                transcript.flush()
                yield
                self.set_status(kind, "finished")
            except BaseException as error:
                self.record_end(kind, error)
                raise

    def record_end(self, kind: str, error: BaseException) -> None:
        """As far as the disk allows: `error` is the one to report."""
        with suppress(RunError, OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            # submitit exits from its signal handler when it queues a job again.
            causes = {KeyboardInterrupt: "Ctrl-C", Terminated: "SIGTERM", SystemExit: "the process was told to exit"}
            if type(error) in causes:
                self.set_status(kind, "interrupted", causes[type(error)])
                error.add_note(f"Finish it with: graphtrain resume {self.path}")
                return
            self.set_status(kind, "failed", describe_error(error))
            with (self / LOG).open("a", encoding="utf-8") as file:
                file.writelines(traceback.format_exception(error))


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
