"""Parity and speed of the GPU engines."""

import sys

import numpy as np
import torch

from benchmarks.epochs import prepared, race
from graphtrain.runs.checkpoint import Checkpoint

_ENGINES = ("reference", "auto", "fast")


def main(only: str) -> None:
    """parity of each engine with the reference on a GPU, then their speed"""
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    agree = True
    for settings in ("dataset=nci1", "dataset=nci1 model=gin", "dataset=bbbp model=gine"):
        if only not in settings + ";":
            continue
        # Small SGD steps, since Adam turns rounding in tiny gradients into whole steps.
        runs = [prepared(f"{settings} engine={engine} optimizer=sgd lr=0.001", 1, "cuda")[0] for engine in _ENGINES]
        losses = np.array(
            [[[row["train_loss"], row["val_loss"]] for row in run.fit(Checkpoint()).history] for run in runs]
        )
        for engine, found in zip(_ENGINES, losses, strict=True):
            gap = float(np.abs(found / losses[0] - 1).max())
            agree &= gap < 1e-2
            theirs, ours = race(*prepared(f"{settings} engine={engine}", 7, "cuda"))
            print(
                f"{settings} engine={engine}: losses within {gap:.0e}; "
                f"plain {theirs * 1e3:.0f} ms, ours {ours * 1e3:.1f} ms, {theirs / ours:.1f} times"
            )
    if not agree:
        sys.exit("An engine's losses differ from the reference's by more than 1%.")
