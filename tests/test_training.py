"""The main job, from the command line."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from samples import probabilities, read_json, read_rows, rings_and_stars, run_of, write_jsonl
from sklearn import metrics as sk
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from graphtrain.data.batching import epoch_order
from graphtrain.engines.reference import ReferenceEngine
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.training import memory
from graphtrain.training.optimizers import learning_rates


@pytest.fixture(scope="module")
def digits(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("digits") / "run"
    return run, command("train", "model=gcn", "pool=mean", "device=cpu", f"out={run}")


@pytest.fixture
def small():
    return [
        "train",
        f"dataset.path={write_jsonl('g.jsonl', rings_and_stars())}",
        "epochs=3",
        "batch_size=8",
        "device=cpu",
    ]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_default_command_learns_digits_and_leaves_a_whole_folder(digits):
    run, outcome = digits
    metrics, history = read_json(run / "metrics.json"), read_rows(run / "history.csv")
    assert metrics["test"]["accuracy"] >= 0.85
    assert metrics["data"]["graphs"] == 1797
    assert metrics["best_epoch"] == np.argmin([float(row["val_loss"]) for row in history])
    assert metrics["val"]["loss"] == float(history[metrics["best_epoch"]]["val_loss"])
    assert len(history) == min(100, metrics["best_epoch"] + 31)
    assert {
        "epoch",
        "train_loss",
        "val_accuracy",
        "train_seconds",
        "epoch_seconds",
        "peak_memory_mb",
        "peak_gpu_memory_mb",
    } <= set(history[0])
    assert {"command", "versions", "git", "hardware", "threads", "data_hash"} <= set(read_json(run / "provenance.json"))
    assert read_json(run / "status.json")["state"] == "finished"
    assert "on the CPU" in outcome.err
    assert "on the CPU" in (run / "train.log").read_text()
    assert not re.search(r"[\x1b\r]", outcome.out + outcome.err)


def test_metrics_equal_scikit_learns_on_the_predictions(digits):
    for part in ("val", "test"):
        rows = [row for row in read_rows(digits[0] / "predictions.csv") if row["split"] == part]
        labels, decided = ([row[name] for row in rows] for name in ("label", "prediction"))
        p = np.array([[float(row[f"p_{i}"]) for i in range(10)] for row in rows])
        expected = {
            "loss": sk.log_loss(labels, p),
            "accuracy": sk.accuracy_score(labels, decided),
            "balanced_accuracy": sk.balanced_accuracy_score(labels, decided),
            "f1_macro": sk.f1_score(labels, decided, average="macro"),
            "auroc": sk.roc_auc_score(labels, p, multi_class="ovr"),
            "average_precision": sk.average_precision_score(labels, p),
        }
        assert [row["id"] for row in rows] == read_json(digits[0] / "split.json")[part]
        assert read_json(digits[0] / "metrics.json")[part] == pytest.approx(expected, abs=1e-6)


def test_evaluate_gives_the_saved_scores_and_writes_nothing(command, digits):
    before = snapshot(digits[0])
    assert command("evaluate", digits[0], "--json").json == read_json(digits[0] / "metrics.json")
    assert "cannot change lr" in command("evaluate", digits[0], "lr=1", status=2).err
    assert snapshot(digits[0]) == before


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_losses_agree_step_by_step_with_a_plain_pyg_loop(engine, monkeypatch):
    graphs = rings_and_stars(50)
    run = run_of(graphs, engine=engine, batch_size=8, epochs=4)
    nodes = torch.cat([graph.x for graph in graphs])
    for graph in graphs:
        graph.x = (graph.x - nodes.mean(0)) / nodes.std(0, correction=0)
    first, second, head = layers = torch.nn.ModuleList([GCNConv(2, 64), GCNConv(64, 64), torch.nn.Linear(64, 2)])
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(run.engine.network.parameters()).detach(), layers.parameters()
    )
    optimizer, expected = torch.optim.Adam(layers.parameters(), 0.01), []
    for epoch in range(4):
        for batch in DataLoader([graphs[i] for i in epoch_order(np.arange(50), 0, epoch)], 8):
            hidden = second(first(batch.x, batch.edge_index).relu(), batch.edge_index).relu()
            loss = torch.nn.functional.cross_entropy(head(global_mean_pool(hidden, batch.batch)), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            expected.append(loss.item())

    found, train = [], run.engine.train

    def step_by_step(steps):
        totals = [train([step]) for step in steps]
        found.extend(float(total) / len(step.batches[0]) for total, step in zip(totals, steps, strict=True))
        return sum(totals)

    monkeypatch.setattr(run.engine, "train", step_by_step)
    history = run.fit(Checkpoint()).history
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert history[0]["train_loss"] == pytest.approx(np.average(expected[:7], weights=[8] * 6 + [2]))


def test_evaluation_modes_agree_and_batch_as_they_say(monkeypatch):
    run = run_of(rings_and_stars(), "model=gin", engine="reference")
    sizes = []
    run.engine.network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].num_graphs))

    def scores(mode, size):
        sizes.clear()
        logits = run.engine.infer(run.graphs, np.arange(60), run.config.eval.but(mode=mode, batch_size=size)).logits
        return run.data.task.probabilities(logits), max(sizes)

    expected = scores("full", 7)[0]
    for mode, size, largest in (("full", 1, 60), ("auto", 7, 60), ("accumulate", 1, 1), ("accumulate", 7, 7)):
        assert scores(mode, size) == (pytest.approx(expected, abs=1e-5), largest)
    monkeypatch.setattr("graphtrain.engines.reference.FULL_BATCH_NODES", 10)
    assert scores("auto", 7) == (pytest.approx(expected, abs=1e-5), 7)


def test_workers_and_sweeps_leave_every_bit_alone(command, small):
    shared = [*small, "engine=reference", "model.dropout=0.3"]
    command(*shared, "out=alone")
    command(*shared, "-m", "num_workers=2,0", "out=sweep")
    assert (
        read_rows("alone/predictions.csv")
        == read_rows("sweep/0/predictions.csv")
        == read_rows("sweep/1/predictions.csv")
    )


def test_a_sweep_ranks_on_validation_and_records_failures(command, small):
    outcome = command(*small, "-m", "lr=0.0001,1e30,0.02,-1", "out=sweep", status=1)
    rows = read_rows("sweep/summary.csv")
    assert [(row["rank"], row["lr"], row["state"]) for row in rows] == [
        ("1", "0.02", "finished"),
        ("2", "0.0001", "finished"),
        ("", "1e+30", "failed"),
        ("", "-1", "failed"),
    ]
    assert float(rows[0]["test_accuracy"]) == read_json("sweep/2/metrics.json")["test"]["accuracy"]
    assert all(float(rows[0][name]) > 0 for name in ("seconds_per_epoch", "graphs_per_second", "peak_memory_mb"))
    assert "NaN" in rows[2]["cause"]
    assert "Job 3 failed" in outcome.out
    assert Path("sweep/sweep.png").read_bytes().startswith(b"\x89PNG")


def test_peak_memory_is_each_jobs_own():
    first = memory.PeakMemory(torch.device("cpu"))
    held = np.ones(300 * 2**20, dtype=np.uint8)
    peak = first.read()["peak_memory_mb"]
    del held
    assert (
        first.read()["peak_memory_mb"] >= peak > memory.PeakMemory(torch.device("cpu")).read()["peak_memory_mb"] + 250
    )


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_a_nan_loss_stops_the_run(command, small, engine):
    assert "NaN" in command(*small, "lr=1e30", f"engine={engine}", "out=run", status=1).err
    assert read_json("run/status.json")["state"] == "failed"


def test_runs_never_share_or_overwrite_a_folder(command, small):
    command(*small), command(*small)
    first, _ = Path("outputs").iterdir()
    before = snapshot(first)
    assert "never overwritten" in command(*small, f"out={first}", status=2).err
    assert snapshot(first) == before


def test_reproduce_matches_then_names_what_differs(command, small):
    command(*small, "threads=3", "engine=reference", "out=run")
    before = snapshot("run")
    outcome = command("reproduce", "run")
    assert "bit-identical" in outcome.out
    assert "3 threads" in outcome.err
    assert snapshot("run") == before

    record = Path("run/provenance.json")
    record.write_text(
        re.sub(r'"graphtrain": "\w{64}"', '"graphtrain": "old"', record.read_text().replace(torch.__version__, "1.0"))
    )
    Path("run/config.yaml").write_text(yaml.safe_dump(yaml.safe_load(before[Path("run/config.yaml")]) | {"seed": 1}))
    said = command("reproduce", "run", status=1).out
    assert all(words in said for words in ("Probabilities differ", "code: graphtrain has changed", "torch was 1.0"))
    write_jsonl("g.jsonl", rings_and_stars(seed=1))
    assert "data: its content has changed" in command("reproduce", "run", status=1).out
    assert "has changed" in command("evaluate", "run", status=2).err


def test_the_monitor_picks_the_epoch_and_an_undefined_one_is_refused(command, small):
    command(*small, "epochs=8", "monitor=accuracy", "lr=0.001", "out=run")
    assert read_json("run/metrics.json")["best_epoch"] == np.argmax(
        [float(row["val_accuracy"]) for row in read_rows("run/history.csv")]
    )
    assert "undefined" in command(*small, "monitor=auroc", "split.val=0.01", status=2).err


def test_schedules_follow_torchs():
    spec, weight = (run_of(rings_and_stars(4), epochs=40).config.training(), torch.nn.Parameter(torch.zeros(1)))
    badness = [3, 2, *[2.5] * 13, 1, *[1] * 24]
    for name in ("cosine", "plateau"):
        optimizer = torch.optim.SGD([weight], spec.lr)
        optimizer.step()
        cosine, plateau = (
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40),
            torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5),
        )
        for epoch, value in enumerate(badness):
            assert learning_rates(spec.but(schedule=name), 1, badness[:epoch]) == pytest.approx(
                optimizer.param_groups[0]["lr"]
            )
            cosine.step() if name == "cosine" else plateau.step(value)
    warming = np.concatenate(
        [learning_rates(spec.but(schedule="cosine", warmup_epochs=2), 2, badness[:epoch]) for epoch in range(3)]
    )
    assert warming[:5] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])
    assert warming[5] < 0.01


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_is_near_full_precision(command, small, precision):
    command(*small, "engine=reference", "grad_clip=1", "out=full")
    command(*small, f"precision={precision}", "grad_clip=1", "out=mixed")
    gaps = [
        np.abs(p - probabilities("full/predictions.csv")[graph]).max()
        for graph, p in probabilities("mixed/predictions.csv").items()
    ]
    assert 0 < max(gaps) < 0.1


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_accumulation_equals_one_large_batch_with_an_uneven_last_window(engine):
    def weights(**changes):
        run = run_of(rings_and_stars(29), engine=engine, epochs=2, optimizer="sgd", class_weights="balanced", **changes)
        return copy.deepcopy(run.fit(Checkpoint()).best_weights)

    torch.testing.assert_close(weights(batch_size=4, grad_accumulation=3), weights(batch_size=12), rtol=1e-5, atol=1e-6)


def test_an_automatic_batch_size_is_recorded_and_leaves_enough_steps(command, monkeypatch):
    shared = [
        "train",
        f"dataset.path={write_jsonl('g.jsonl', rings_and_stars(500))}",
        "epochs=1",
        "batch_size=auto",
        "device=cpu",
    ]
    command(*shared, "out=steps")
    monkeypatch.setattr(memory, "CPU_BATCH_NODES", 40)
    command(*shared, "out=nodes")
    assert [yaml.safe_load(Path(name, "config.yaml").read_text())["batch_size"] for name in ("steps", "nodes")] == [
        16,
        4,
    ]


def with_memory_for(nodes):
    def check(module, inputs):
        if inputs[0].num_nodes > nodes:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return check


def test_a_device_is_probed_with_the_largest_graphs():
    run = run_of(rings_and_stars(900), "model=mlp", engine="reference")
    run.engine.network.register_forward_pre_hook(with_memory_for(160))
    # The largest graphs have 9 nodes: 16 and a quarter more need 180, where average ones need 130.
    assert memory.largest_batch_size(run.engine.network, run.graphs, run.split.train, torch.device("meta")) == 8


def test_out_of_memory_falls_back_in_evaluation_and_advises_in_training(command, small, monkeypatch):
    def limited(self, network, *rest, original=ReferenceEngine.__init__):
        network.register_forward_pre_hook(with_memory_for(20))
        original(self, network, *rest)

    command(*small, "engine=reference", "batch_size=2", "out=roomy")
    monkeypatch.setattr(ReferenceEngine, "__init__", limited)
    assert "Out of memory in evaluation" in command(*small, "engine=reference", "batch_size=2", "out=tight").err
    assert read_json("tight/metrics.json")["test"] == pytest.approx(read_json("roomy/metrics.json")["test"], abs=1e-5)
    assert "batch_size=4 grad_accumulation=2" in command(*small, "engine=reference", status=1).err


def test_tensorboard_gets_each_epoch(command, small):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command(*small, "logger=tensorboard", "out=run")
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("val_loss")
    assert [event.value for event in logged] == pytest.approx(
        [float(row["val_loss"]) for row in read_rows("run/history.csv")]
    )
