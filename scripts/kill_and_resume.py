"""Kill runs at random moments, resume each, and compare it with a run that was left alone.

    python scripts/kill_and_resume.py [--runs 30] [--seed 0] [KEY=VALUE ...]

The engines take turns, and so do SIGKILL, SIGTERM and SIGINT.
"""

import argparse
import csv
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXIT_STATUS = {signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 130}
# Checkpoints every 0.3 s, so that a short run has many, and kills land inside their writing too.
_COMMAND = (
    "import sys, graphtrain.commands.run as r, graphtrain.cli as c; r.CHECKPOINT_SECONDS = 0.3; sys.exit(c.main())"
)


def start(*arguments: object) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", _COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def wait_for(path: Path, process: subprocess.Popen[str]) -> None:
    while not path.exists():
        if process.poll() is not None:
            sys.exit(f"The run ended before it wrote {path}:\n{process.communicate()[1]}")
        time.sleep(0.005)


def outcome(run: Path) -> tuple[object, ...]:
    with (run / "history.csv").open() as file:
        history = [
            {k: v for k, v in row.items() if not k.endswith(("_seconds", "_mb"))} for row in csv.DictReader(file)
        ]
    return history, *((run / name).read_bytes() for name in ("model.safetensors", "predictions.csv", "metrics.json"))


def uninterrupted(run: Path, settings: list[str]) -> tuple[tuple[object, ...], float]:
    """The outcome, and the seconds from config.yaml to metrics.json."""
    process = start("train", *settings, f"out={run}")
    wait_for(run / "config.yaml", process)
    began = time.monotonic()
    wait_for(run / "metrics.json", process)
    seconds = time.monotonic() - began
    process.communicate()
    return outcome(run), seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()
    shared = ["model=gin", "model.dropout=0.1", "schedule=cosine", "patience=null", "device=cpu"]
    engines = [
        [*shared, f"engine={engine}", f"epochs={epochs}", *options.settings]
        for engine, epochs in (("fast", 30), ("reference", 6))
    ]
    moments, matches = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        expected = [uninterrupted(Path(folder, f"whole_{i}"), settings) for i, settings in enumerate(engines)]
        for i in range(options.runs):
            run, number = Path(folder, str(i)), list(EXIT_STATUS)[i % 3]
            wanted, seconds = expected[i % 2]
            process = start("train", *engines[i % 2], f"out={run}")
            wait_for(run / "config.yaml", process)
            time.sleep(delay := moments.uniform(0, seconds))
            process.send_signal(number)
            errors = process.communicate()[1]
            state = json.loads((run / "status.json").read_text())["state"]
            is_sound = state == "finished" or (process.returncode == EXIT_STATUS[number] and "Traceback" not in errors)
            resumed = start("resume", run)
            errors += resumed.communicate()[1]
            is_same = is_sound and resumed.returncode == 0 and outcome(run) == wanted
            matches += is_same
            print(
                f"{i}: {number.name} after {delay:.2f} s, status {process.returncode}, {state}: "
                f"{'matches' if is_same else 'DIFFERS ' + errors}",
                flush=True,
            )
    print(f"{matches} of {options.runs} match")
    return 0 if matches == options.runs else 1


if __name__ == "__main__":
    sys.exit(main())
