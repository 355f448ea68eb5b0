"""`compare`, `tune`, the report, and the absence of leaks."""

import json
import re
import signal
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
import yaml
from samples import dataset_of, probabilities, read_json, read_rows, rings_and_stars, write_files, write_jsonl

from graphtrain import baselines
from graphtrain.commands import run, search
from graphtrain.report.comparison import Comparison, Entry, Pair, write_comparison
from graphtrain.schema import DatasetSpec

HOSTILE = "<script>alert(1)</script> $x_1^{ 50% & \\input"


@pytest.fixture
def small():
    return [f"dataset.path={write_jsonl('g.jsonl', rings_and_stars())}", "epochs=3", "device=cpu"]


def trials(folder):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in read_rows(f"{folder}/trials.csv")]


def test_scrambled_test_labels_change_nothing_but_the_test_score(command):
    graphs = rings_and_stars(100)
    Path("split.json").write_text(
        json.dumps({"train": list(range(50)), "val": list(range(50, 70)), "test": list(range(70, 100))})
    )
    shared = [
        "split=file",
        "split.path=split.json",
        "epochs=6",
        "threshold=f1",
        "class_weights=balanced",
        "trials=4",
        "device=cpu",
    ]
    command("tune", f"dataset.path={write_jsonl('a.jsonl', graphs)}", *shared, "out=true")
    for graph, label in zip(graphs[70:], np.random.default_rng(0).random(30) < 0.2, strict=True):
        graph.y = torch.tensor([int(label)])
    command("tune", f"dataset.path={write_jsonl('a.jsonl', graphs)}", *shared, "out=scrambled")
    assert trials("true") == trials("scrambled")
    for name in ("conf/best.yaml", "best/model.safetensors"):
        assert Path("true", name).read_bytes() == Path("scrambled", name).read_bytes()
    true, scrambled = read_json("true/best/metrics.json"), read_json("scrambled/best/metrics.json")
    assert [key for key in true if true[key] != scrambled[key]] == ["test"]
    assert true["thresholds"]


def test_near_copies_of_subjects_score_at_chance_only_under_a_group_split(command):
    random, graphs = np.random.default_rng(0), []
    for subject, label in zip(rings_and_stars(40)[::2], random.permutation(20) % 2, strict=True):
        fingerprint = random.normal(size=16)
        for _ in range(5):
            graphs.append(subject.clone())
            graphs[-1].x = torch.tensor(fingerprint + 0.01 * random.normal(size=(subject.num_nodes, 16)))
            graphs[-1].y = torch.tensor([label])
    shared = [
        "train",
        f"dataset.path={write_jsonl('g.jsonl', graphs, subject=[i // 5 for i in range(100)])}",
        "split=kfold",
        "split.num_folds=5",
        "epochs=30",
    ]
    command(*shared, "out=leaky"), command(*shared, "split.column=subject", "out=grouped")
    for fold in range(5):
        subjects = [{int(graph) // 5 for graph in ids} for ids in read_json(f"grouped/fold_{fold}/split.json").values()]
        assert sum(map(len, subjects)) == 20
    assert read_json("leaky/metrics.json")["test"]["accuracy"] > 0.9
    assert 0.25 <= read_json("grouped/metrics.json")["test"]["accuracy"] <= 0.75


@pytest.mark.parametrize(
    ("split", "method"), [([], "bootstrap"), (["split=kfold", "split.num_folds=3"], "Nadeau and Bengio")]
)
def test_compare_sets_runs_beside_baselines(command, small, split, method):
    command("train", *small, *split, "-m", "model=gcn,mlp", "out=sweep")
    command("train", *small, *split, "lr=0.1", "repeats=2", "out=run")
    said = command("compare", "sweep", "run", "--out", "table").out
    rows = {row["name"]: row for row in read_rows("table/comparison.csv")}
    assert set(rows) == {
        "gcn lr=0.01 repeats=1",
        "gcn lr=0.1 repeats=2",
        "mlp",
        "majority class",
        "structure-blind",
        "Weisfeiler-Lehman",
    }
    assert float(rows["gcn lr=0.1 repeats=2"]["mean"]) == pytest.approx(
        read_json("run/metrics.json")["test"]["accuracy"]
    )
    # Degrees tell a ring from a star, and half the graphs are of each class.
    assert [float(rows[name]["mean"]) for name in ("Weisfeiler-Lehman", "majority class")] == [1, 0.5]
    assert len(read_rows("table/pairs.csv")) == 15
    assert method in said
    assert said.endswith("no GNN beats the best baseline.\n")
    assert all("structure-blind" in Path(f"table/comparison.{ending}").read_text() for ending in ("md", "tex", "html"))


def test_compare_refuses_other_splits_and_other_data(command, small):
    command("train", *small, "out=a"), command("train", *small, "split.seed=1", "out=b")
    command("train", *small, f"dataset.path={write_jsonl('other.jsonl', rings_and_stars(seed=1))}", "out=c")
    assert "different splits" in command("compare", "a", "b", status=2).err
    assert "different data" in command("compare", "a", "c", status=2).err


def test_multilabel_with_the_linear_subtree_model(command, monkeypatch):
    graphs = rings_and_stars(100)
    for i, graph in enumerate(graphs):
        graph.y = torch.tensor([i % 2, float("nan") if i % 7 == 0 else 1 - i % 2])
    monkeypatch.setattr(baselines, "MOST_KERNEL_GRAPHS", 10)
    monkeypatch.setattr(baselines, "_kernel_of", None)
    command("train", f"dataset.path={write_jsonl('g.jsonl', graphs)}", "epochs=1", "out=run")
    command("compare", "run", "--out", "table")
    rows = {row["name"]: (row["metric"], float(row["mean"])) for row in read_rows("table/comparison.csv")}
    assert (rows["Weisfeiler-Lehman"], rows["majority class"]) == (("auroc", 1), ("auroc", 0.5))


def test_the_subtree_kernel_is_networkxs():
    from collections import Counter

    graphs = [nx.gnm_random_graph(7, 8, seed) for seed in range(12)]
    for i, graph in enumerate(graphs):
        graph.graph["label"] = i % 2
        nx.set_node_attributes(graph, {node: "ab"[node % 2] for node in graph}, "atom")
    counts = baselines.Baselines(dataset_of(graphs), "accuracy", True, DatasetSpec())._subtree_counts()
    hashes = [
        nx.weisfeiler_lehman_subgraph_hashes(g, node_attr="atom", iterations=3, include_initial_labels=True)
        for g in graphs
    ]
    for depth in range(4):
        bags = [Counter(rounds[depth] for rounds in found.values()) for found in hashes]
        assert (counts[depth] @ counts[depth].T).toarray().tolist() == [
            [sum(a[key] * b[key] for key in a) for b in bags] for a in bags
        ]


@pytest.mark.parametrize(
    ("p", "words"),
    [
        (0.01, "beyond noise (p = 0.01); {} beats all the baselines"),
        (0.2, "within noise (p = 0.2); no GNN beats all the baselines beyond"),
    ],
)
def test_the_verdict_and_escaping(p, words, tmp_path):
    entries = [Entry(HOSTILE, "GNN", 0.9, 0.01, 1), Entry("blind", "baseline", 0.8, 0.01, 1)]
    comparison = Comparison(HOSTILE, "accuracy", 10, entries, [Pair(HOSTILE, "blind", 0.1, p, p)])
    write_comparison(tmp_path, comparison)
    assert words.format(HOSTILE) in comparison.verdict
    assert r"\$x\_1\textasciicircum{}\{ 50\% \& \textbackslash{}input" in Path("comparison.tex").read_text()
    assert not any("<script>" in Path(f"comparison.{ending}").read_text() for ending in ("html", "md", "tex"))


def test_a_nested_search_gives_each_fold_its_own_winner_and_refits(command, small):
    shared = [*small, "split=kfold", "split.num_folds=2"]
    command(
        "tune",
        *shared,
        "trials=4",
        "model.hidden=8",
        "model.layers=1,2",
        "lr=tag(log,interval(0.001,0.1))",
        "refit=true",
        "out=search",
    )
    for fold in "01":
        rows = [row for row in trials("search") if row["fold"] == fold]
        assert len(rows) == 4
        assert "model.hidden" not in rows[0]
        assert all(row["model.layers"] in "12" and 0.001 <= float(row["lr"]) <= 0.1 for row in rows[1:])
        assert read_json(f"search/fold_{fold}/metrics.json")["val"]["loss"] == min(
            float(row["val_loss"]) for row in rows
        )
    winner = min(trials("search"), key=lambda row: float(row["val_loss"]))
    command(
        "train", "--config-dir", "search/conf", "--config-name", "best", f"split.fold={winner['fold']}", "out=again"
    )
    assert read_rows("again/predictions.csv") == read_rows(f"search/fold_{winner['fold']}/predictions.csv")
    for i, model in enumerate(("search", "search/model.safetensors", "again")):
        command("predict", model, "g.jsonl", "--out", f"{i}.csv")
    assert read_rows("0.csv") == read_rows("1.csv") != read_rows("2.csv")
    assert len(probabilities("0.csv")) == 60
    assert "gcn tuned" in command("compare", "search").out


def test_failed_and_pruned_trials_are_recorded(command, small):
    write_files("my", {"search/mlp.yaml": "lr: [1.0e+30, 1.0e-7, 0.02]\n"})
    fixed = ["model=mlp", "model.hidden=8", "model.dropout=0", "pool=mean", "epochs=21"]
    command("tune", "--config-dir", "my", *small, *fixed, "trials=20", "out=search")
    rows = trials("search")
    assert {row["state"] for row in rows} == {"complete", "fail", "pruned"}
    assert all("NaN" in row["cause"] for row in rows if row["state"] == "fail")
    assert yaml.safe_load(Path("search/conf/best.yaml").read_text())["lr"] in (0.01, 0.02)
    assert "every trial failed" in command("tune", *small, "lr=1e30", "trials=2", status=1).err


def test_a_resumed_search_goes_on_as_it_would_have(command, small, monkeypatch):
    command("tune", *small, "trials=4", "out=whole")
    calls = []

    def prepare(*arguments):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return run.prepare(*arguments)

    monkeypatch.setattr(search, "prepare", prepare)
    command("tune", *small, "trials=4", "out=cut", status=143)
    command("resume", "cut")
    assert len(calls) == 5
    assert [row | {"trial": 0} for row in trials("cut")] == [row | {"trial": 0} for row in trials("whole")]


def test_budgets(command, small):
    (
        command("tune", *small, "minutes=0.00001", "out=brief"),
        command("tune", *small, "trials=5", "jobs=2", "out=shared"),
    )
    assert (len(trials("brief")), len(trials("shared"))) == (1, 5)
    for setting, words in (
        ("model.hiden=1,2", "model.hidden"),
        ("split.seed=0,1", "cannot be searched"),
        ("trials=0", "greater than 0"),
    ):
        assert words in command("tune", *small, setting, status=2).err


@pytest.mark.parametrize("model", ["gcn", "gin", "gine", "sage", "graphconv", "gat", "rgcn", "gps", "mlp"])
def test_every_value_of_each_default_space_is_valid(model):
    from graphtrain.config import Composer, with_settings

    config, spec = Composer().compose_search([f"model={model}"])
    assert spec.trials == 30
    for key, options in spec.space.items():
        values = options if isinstance(options, list) else [options.low, options.high]
        assert len({with_settings(config.model_dump(), {key: value}).model_dump_json() for value in values}) == len(
            values
        )


def test_the_report_is_self_contained_and_escapes_users_text(command):
    graphs = rings_and_stars(100)
    names = [HOSTILE if i % 3 else "plain" for i in range(100)]
    data = write_jsonl("g.jsonl", graphs, labels=False, label=names, id=[f"<b>{i}</b>" for i in range(100)])
    shared = ["train", f"dataset.path={data}", "epochs=2"]
    (
        command(*shared, "out=run"),
        command(*shared, "repeats=2", "out=study"),
        command(*shared, "-m", "lr=0.1,0.01", "out=sweep"),
    )
    page = Path("run/report.html").read_text()
    assert f'headline">{read_json("run/metrics.json")["test"]["accuracy"]:.3f}<' in page
    assert all(
        words in page
        for words in (
            "95% interval",
            "Confusion matrix",
            "<circle",
            "graphtrain train dataset.path=g.jsonl",
            "&lt;script&gt;",
        )
    )
    assert [str(path) for path in Path("study").rglob("report.html")] == ["study/report.html"]
    for folder in ("run", "study", "sweep"):
        page = Path(folder, "report.html").read_text()
        assert not re.search(r"<script|<b>\d+</b></b>|https?://|<link", page)
        assert [source[:10] for source in re.findall(r'src="([^"]*)"', page)] == ["data:image"] * 2
