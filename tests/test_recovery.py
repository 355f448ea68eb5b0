"""Interruptions, damaged files and stored formats."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from samples import dataset_of, probabilities, read_json, read_rows, rings_and_stars, write_jsonl

from graphtrain.commands import run
from graphtrain.data.colours import graph_hashes
from graphtrain.files import cache_folder, scratch_folder
from graphtrain.runs.folder import RunFolder
from graphtrain.runs.model_file import MODEL_FORMAT
from graphtrain.runs.tensor_file import read_tensors, write_tensors

ROOT = Path(__file__).parents[1]


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    data = write_jsonl("g.jsonl", rings_and_stars())
    return [
        "train",
        f"dataset.path={data}",
        "model=gin",
        "model.dropout=0.2",
        "epochs=6",
        "batch_size=8",
        "device=cpu",
        "threads=2",
    ]


@pytest.fixture
def interrupt(monkeypatch):
    """Do something in place of the n-th checkpoint."""

    def arrange(count, action=lambda: signal.raise_signal(signal.SIGTERM)):
        saved, original = [], run.save_checkpoint

        def save(*arguments):
            saved.append(1)
            if len(saved) == count:
                action()
            original(*arguments)

        monkeypatch.setattr(run, "save_checkpoint", save)
        return saved

    return arrange


def outcome(folder):
    history = [
        {k: v for k, v in row.items() if not k.endswith(("_seconds", "_mb"))}
        for row in read_rows(f"{folder}/history.csv")
    ]
    return history, *(
        Path(folder, name).read_bytes() for name in ("model.safetensors", "predictions.csv", "metrics.json")
    )


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "settings",
    [
        "engine=fast schedule=cosine",
        "engine=reference schedule=plateau",
        "engine=fast optimizer=sgd patience=2 lr=0.5",
        "precision=16-mixed",
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_resumed_run_is_bit_identical(command, small, interrupt, settings, count):
    command(*small, *settings.split(), "out=whole")
    interrupt(count) if count == 3 else interrupt(count, ctrl_c)
    assert "graphtrain resume" in command(*small, *settings.split(), "out=cut", status=143 if count == 3 else 130).err
    assert read_json("cut/status.json")["state"] == "interrupted"
    Path("cut").rename("moved")
    assert ("Resuming after epoch 1" in command("resume", "moved").err) == (count == 3)
    assert outcome("moved") == outcome("whole")


def test_real_signals_at_random_moments():
    settings = [f"dataset.path={write_jsonl('g.jsonl', rings_and_stars(400)).absolute()}", "epochs=12"]
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/kill_and_resume.py", "--runs", "3", *settings],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.endswith("3 of 3 match\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("settings", "members"), [("split=kfold split.num_folds=3", "fold_{}"), ("-m seed=0,1,2", "{}")]
)
def test_a_study_or_sweep_resumes_and_skips_what_is_done(command, small, interrupt, settings, members):
    command(*small, *settings.split(), "out=whole")
    saved = interrupt(9)
    command(*small, *settings.split(), "out=cut", status=143)
    command("resume", "cut")
    assert len(saved) == 3 * 6 + 1
    assert all(outcome(f"cut/{members.format(i)}") == outcome(f"whole/{members.format(i)}") for i in range(3))
    assert read_json("cut/status.json")["state"] == "finished"


def test_checkpoints_come_after_the_first_epoch_and_then_by_the_clock(command, small, interrupt, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 1e6)
    saved = interrupt(0)
    command(*small, "out=run")
    assert len(saved) == 2


def test_resume_refuses_a_live_run_changed_data_and_a_damaged_checkpoint(command, small, interrupt):
    interrupt(3)
    command(*small, "out=run", status=143)
    with RunFolder(Path("run")).locked():
        assert "live process" in command("resume", "run", status=2).err
    write_jsonl("g.jsonl", rings_and_stars(seed=1))
    assert "has changed" in command("resume", "run", status=2).err
    write_jsonl("g.jsonl", rings_and_stars())
    checkpoint = Path("run/checkpoints/last.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    assert "last.safetensors is damaged" in command("resume", "run", status=2).err


def test_a_full_disk_is_named_and_leaves_the_last_good_checkpoint(command, small, interrupt, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command(*small, "out=whole")
    with monkeypatch.context() as disk:
        interrupt(3, lambda: disk.setattr(os, "fsync", full))
        assert "last.safetensors: No space left" in command(*small, "out=run", status=1).err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.safetensors"]
    assert "Resuming after epoch 1" in command("resume", "run").err
    assert outcome("run") == outcome("whole")


def test_a_folder_that_cannot_be_made_is_named(command, small):
    assert "Cannot write to" in command(*small, "out=g.jsonl/run", status=2).err


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9],
        lambda b: b[:-4] + b"oops",
        lambda b: b.replace(b'hidden\\": 64', b'hidden\\": 65'),
        lambda b: b"",
    ],
)
def test_a_damaged_model_file_is_named(command, small, damage):
    command(*small, "epochs=1", "out=run")
    Path("model").write_bytes(damage(Path("run/model.safetensors").read_bytes()))
    assert "model is damaged" in command("predict", "model", "g.jsonl", "--out", "p.csv", status=2).err


def test_a_damaged_file_beside_the_store_is_computed_again(command, small):
    hashes = graph_hashes(store := dataset_of("g.jsonl").store).copy()
    path = store.folder / "hashes.npy"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert "hashes.npy is damaged" in command(*small, "epochs=1").err
    assert (graph_hashes(store) == hashes).all()


def test_only_long_abandoned_scratch_folders_are_removed():
    (abandoned := cache_folder("scratch") / "abandoned").mkdir()
    os.utime(abandoned, (0, 0))
    with scratch_folder() as live, scratch_folder():
        assert (live.exists(), abandoned.exists()) == (True, False)


def test_newer_formats_are_refused(command, small):
    command(*small, "epochs=1", "out=run")
    tensors, content = read_tensors(Path("run/model.safetensors"), MODEL_FORMAT)
    write_tensors(Path("model"), tensors, content | {"format": 99})
    for path in (Path("run/status.json"), dataset_of("g.jsonl").store.folder / "store.json"):
        path.write_text(json.dumps(read_json(path) | {"format": 99}))
    for arguments in (["predict", "model", "g.jsonl", "--out", "p.csv"], ["evaluate", "run"], small):
        assert "has format 99" in command(*arguments, status=2).err


@pytest.mark.parametrize(
    "model",
    sorted(ROOT.glob("tests/stored/*_models/*.safetensors")),
    ids=lambda path: f"{path.parent.name} {path.stem}",
)
def test_model_files_stored_by_each_release_predict_as_they_did(command, model):
    command("predict", model, model.parent / "data", "--out", "p.csv")
    assert_frame_equal(pl.read_csv("p.csv"), pl.read_csv(model.with_suffix(".csv")), abs_tol=1e-4)


@pytest.mark.parametrize(
    "stored", [file.parent for file in sorted(ROOT.glob("tests/stored/*/config.yaml"))], ids=lambda path: path.name
)
def test_runs_stored_by_each_release_still_open(command, stored):
    shutil.copytree(stored, "run")
    metrics, expected = read_json("run/metrics.json"), probabilities("run/predictions.csv")
    for engine in ("reference", "auto"):
        assert command("evaluate", "run", f"engine={engine}", "--json").json["test"] == pytest.approx(
            metrics["test"], abs=1e-4
        )
    # As if it had been killed just after its last checkpoint.
    Path("run/status.json").write_text(json.dumps(read_json("run/status.json") | {"state": "running"}))
    Path("run/predictions.csv").unlink()
    assert "Resuming" in command("resume", "run").err
    assert all(
        p == pytest.approx(expected[graph], abs=1e-4) for graph, p in probabilities("run/predictions.csv").items()
    )


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]])
def test_resume_refuses_a_changed_split_file(command, small, interrupt, sweep):
    def write_split(train, test):
        Path("s.json").write_text(json.dumps({"train": list(train), "val": [58, 59], "test": list(test)}))

    write_split(range(40), range(40, 58))
    interrupt(3)
    command(*small, *sweep, "split=file", "split.path=s.json", "out=run", status=143)
    write_split(range(18, 58), range(18))
    assert "has changed" in command("resume", "run", status=2).err
