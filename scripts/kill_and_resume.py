"""Kill runs at random moments, resume each, and compare it with a run that was left alone.

    python scripts/kill_and_resume.py [--runs 30] [--seed 0] [KEY=VALUE ...]

The engines take turns, and so do SIGKILL, SIGTERM and SIGINT.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

EXIT_STATUS = {signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 130}
# Each command is a process of its own, forked from one that has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")


def command(arguments: list[str], log: Path) -> None:
    from graphtrain import cli
    from graphtrain.commands import run

    # So that a short run has many checkpoints, and some kills land while one is written.
    run.CHECKPOINT_SECONDS = 0.3
    # A shell's background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    sys.exit(cli.main(arguments))


def start(run: Path, *arguments: object) -> BaseProcess:
    process = PROCESSES.Process(target=command, args=(list(map(str, arguments)), run.with_suffix(".log")))
    process.start()
    return process


def wait_for(path: Path, process: BaseProcess) -> None:
    while not path.exists():
        if not process.is_alive() and not path.exists():
            sys.exit(f"The run ended before it wrote {path}:\n{path.parent.with_suffix('.log').read_text()}")
        time.sleep(0.005)


def outcome(run: Path) -> tuple[object, ...]:
    with (run / "history.csv").open() as file:
        history = [
            {k: v for k, v in row.items() if not k.endswith(("_seconds", "_mb"))} for row in csv.DictReader(file)
        ]
    return history, *((run / name).read_bytes() for name in ("model.safetensors", "predictions.csv", "metrics.json"))


def uninterrupted(run: Path, settings: list[str]) -> tuple[tuple[object, ...], float]:
    """The outcome, and the seconds from config.yaml to metrics.json."""
    process = start(run, "train", *settings, f"out={run}")
    wait_for(run / "config.yaml", process)
    began = time.monotonic()
    wait_for(run / "metrics.json", process)
    seconds = time.monotonic() - began
    process.join()
    return outcome(run), seconds


def killed(
    run: Path, settings: list[str], number: int, seconds: float, moments: random.Random
) -> tuple[float, int | None]:
    """The delay of a signal that met the run unfinished, and the exit status."""
    while True:
        process = start(run, "train", *settings, f"out={run}")
        wait_for(run / "config.yaml", process)
        time.sleep(delay := moments.uniform(0, seconds))
        if process.pid and process.is_alive():
            os.kill(process.pid, number)
        process.join()
        if state_of(run) != "finished":
            return delay, process.exitcode
        # Too late to prove anything. The first run may have been slow, from compiling.
        shutil.rmtree(run)
        run.with_suffix(".log").unlink()
        seconds = delay


def state_of(run: Path) -> str:
    return json.loads((run / "status.json").read_text())["state"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()
    PROCESSES.set_forkserver_preload(["graphtrain.commands.resume", "sklearn.model_selection", "matplotlib.figure"])
    shared = ["model=gin", "model.dropout=0.1", "schedule=cosine", "patience=null", "device=cpu"]
    engines = [
        [*shared, f"engine={engine}", f"epochs={epochs}", *options.settings]
        for engine, epochs in (("fast", 20), ("reference", 4))
    ]
    moments, matches = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        expected = [uninterrupted(Path(folder, f"whole_{i}"), settings) for i, settings in enumerate(engines)]
        for i in range(options.runs):
            run, number = Path(folder, str(i)), list(EXIT_STATUS)[i % 3]
            wanted, seconds = expected[i % 2]
            delay, status = killed(run, engines[i % 2], number, seconds, moments)
            state = state_of(run)
            is_sound = status == EXIT_STATUS[number] and "Traceback" not in run.with_suffix(".log").read_text()
            resumed = start(run, "resume", run)
            resumed.join()
            errors = run.with_suffix(".log").read_text()
            is_same = is_sound and resumed.exitcode == 0 and outcome(run) == wanted
            matches += is_same
            print(
                f"{i}: {number.name} after {delay:.2f} s, status {status}, {state}: "
                f"{'matches' if is_same else 'DIFFERS ' + errors}",
                flush=True,
            )
    print(f"{matches} of {options.runs} match")
    return 0 if matches == options.runs else 1


if __name__ == "__main__":
    sys.exit(main())
