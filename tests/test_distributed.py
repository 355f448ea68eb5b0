"""Several processes, all on loopback."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from samples import read_json, read_rows, rings_and_stars, write_jsonl

from graphtrain.commands.jobs import run_jobs
from graphtrain.training.distributed import Team, launched_team


@pytest.fixture
def small():
    # 49 training graphs: the last batch of one leaves the second process with none.
    data = write_jsonl("g.jsonl", rings_and_stars(61))
    return [
        "train",
        f"dataset.path={data}",
        "epochs=3",
        "batch_size=6",
        "device=cpu",
        "optimizer=sgd",
        "class_weights=balanced",
        "threads=1",
    ]


def assert_same_run(found, expected):
    torch.testing.assert_close(
        load_file(f"{found}/model.safetensors"), load_file(f"{expected}/model.safetensors"), rtol=1e-4, atol=1e-6
    )
    assert [row["id"] for row in read_rows(f"{found}/predictions.csv")] == [
        row["id"] for row in read_rows(f"{expected}/predictions.csv")
    ]
    for ours, theirs in zip(read_rows(f"{found}/history.csv"), read_rows(f"{expected}/history.csv"), strict=True):
        assert float(ours["train_loss"]) == pytest.approx(float(theirs["train_loss"]), rel=1e-5)


def test_two_processes_match_one_inside_a_sweep(command, small):
    # Nine batches: four windows of two, and one of one.
    command(*small, "-m", "num_devices=2,1", "grad_accumulation=2", "engine=reference", "out=sweep")
    assert len(read_json("sweep/0/split.json")["train"]) == 49
    assert_same_run("sweep/0", "sweep/1")


def test_ranks_that_a_launcher_started(command, small, tmp_path):
    command(*small, "out=one")
    # torchrun's variables, with a file in place of its port.
    shared = os.environ | {
        "WORLD_SIZE": "2",
        "GRAPHTRAIN_RENDEZVOUS": (tmp_path / "meet").as_uri(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    arguments = [sys.executable, "-m", "graphtrain", *small]
    ranks = [
        subprocess.Popen(
            arguments, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for rank in range(2)
    ]
    said = [rank.communicate(timeout=300)[0] for rank in ranks]
    assert ([rank.returncode for rank in ranks], said[1]) == ([0, 0], ""), said
    (run,) = Path("outputs").iterdir()
    assert_same_run(run, "one")


@pytest.mark.parametrize("wait_for", ["config.yaml", "history.csv"])
def test_a_rank_that_dies_ends_the_job(small, wait_for):
    arguments = [
        sys.executable,
        "-m",
        "graphtrain",
        *small,
        "num_devices=2",
        "epochs=100000",
        "patience=null",
        "out=run",
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as leader:
        try:
            while leader.poll() is None and not (
                Path("run", wait_for).exists() and psutil.Process(leader.pid).children()
            ):
                time.sleep(0.05)
            (follower,) = psutil.Process(leader.pid).children()
            follower.kill()
            said = leader.communicate(timeout=120)[1]
        finally:
            leader.kill()
    assert (leader.returncode, read_json("run/status.json")["state"]) == (1, "failed")
    assert "died" in said


def test_slurm_tasks_are_a_team_only_when_asked(monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert (launched_team(4), launched_team(1)) == (Team(3, 4, 1), None)


@pytest.mark.parametrize(
    ("launcher", "settings", "last"),
    [("local", "-m seed=0,1", "1"), ("submitit_local", "split=kfold split.num_folds=2", "fold_1")],
)
def test_hydras_launchers_give_the_same_results(command, small, launcher, settings, last):
    command(*small, *settings.split(), "out=here")
    command(*small, *settings.split(), f"hydra/launcher={launcher}", "out=launched")
    assert read_rows(f"launched/{last}/predictions.csv") == read_rows(f"here/{last}/predictions.csv")
    assert read_json("launched/status.json")["state"] == "finished"
    assert Path("launched/launcher/.submitit").is_dir() == ("submitit" in launcher)


def test_a_killed_worker_costs_only_its_own_job(tmp_path):
    def task(index):
        if index == 0:
            os._exit(9)
        (tmp_path / str(index)).touch()

    run_jobs(task, 3, "Job", 2, [], tmp_path)
    assert [(tmp_path / str(index)).exists() for index in range(3)] == [False, True, True]
