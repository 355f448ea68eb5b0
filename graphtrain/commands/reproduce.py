"""`graphtrain reproduce`: run it again, elsewhere, and say whether it matches."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from graphtrain.commands.resume import check_trust
from graphtrain.commands.train import train
from graphtrain.errors import InputError
from graphtrain.runs.folder import PREDICTIONS, RunFolder
from graphtrain.runs.provenance import differences
from graphtrain.spreadsheet import read_csv

# GPU kernels sum in no fixed order, and training amplifies the rounding. So there the test scores
# are compared, and not each probability.
GPU_SCORE_TOLERANCE = 0.03


@dataclass(frozen=True)
class Reproduction:
    matches: bool
    verdict: str
    differences: list[str]


def reproduce(path: Path, trust_code: bool) -> Reproduction:
    original = RunFolder.open(path)
    runs = [run for group in original.folds() for run in group]
    if original.kind == "search":
        raise InputError(f"{path} is a search. Reproduce one of the runs that it ended with, such as {runs[0].path}.")
    config, recorded = original.config(), original.provenance()
    check_trust(config, original, trust_code)
    # A launcher's jobs may have run on other machines than the one that gathered them.
    recorded["hardware"], config = runs[0].provenance()["hardware"], config.but(threads=runs[0].config().threads)
    if not recorded["hardware"]["gpu"]:
        config = config.but(device="cpu")
    # A later release may choose another engine by itself.
    if original.metrics()["engine"] == "reference":
        config = config.but(engine="reference")
    with tempfile.TemporaryDirectory() as scratch:
        again = RunFolder(train(config.but(out=scratch, logger="none"), recorded["command"]).path)
        changed = differences(recorded, again.provenance())
        gap = max(
            _largest_gap(run / PREDICTIONS, again.path / run.path.relative_to(original.path) / PREDICTIONS)
            for run in runs
        )
        before, now = original.metrics()["test"], again.metrics()["test"]
    if any(change.startswith("data") for change in changed):
        return Reproduction(False, "The data is not the data that the run used.", changed)
    if gap == 0 and before == now:
        return Reproduction(True, "The predictions and scores are bit-identical.", changed)
    drift = max(abs((before[name] or 0) - (now[name] or 0)) for name in before if name != "loss")
    if recorded["hardware"]["gpu"] and np.isfinite(gap):
        verdict = f"Test scores differ by at most {drift:.4f}; the tolerance on a GPU is {GPU_SCORE_TOLERANCE}."
        return Reproduction(drift <= GPU_SCORE_TOLERANCE, verdict, changed)
    if np.isinf(gap):
        return Reproduction(False, "The predictions cover other graphs or labels.", changed)
    return Reproduction(
        False, f"Probabilities differ by up to {gap:.3g}, and test scores by up to {drift:.3g}.", changed
    )


def _largest_gap(first: Path, second: Path) -> float:
    if not (first.exists() and second.exists()):
        return np.inf
    before, now = read_csv(first, as_text=True), read_csv(second, as_text=True)
    known, scores = pl.col("^(id|split|source|target|label.*)$"), pl.col("^p_.*$").cast(pl.Float64)
    if before.columns != now.columns or not before.select(known).equals(now.select(known)):
        return np.inf
    return float(np.abs(before.select(scores).to_numpy() - now.select(scores).to_numpy()).max())
