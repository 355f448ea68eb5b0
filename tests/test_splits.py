import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import opened, read_json, read_rows, rings_and_stars, seeds, write_files, write_jsonl

from graphtrain.commands.loading import split_data
from graphtrain.errors import InputError


def splits_of(labels, columns=None, empty=(), **changes):
    """The ids of each fold's parts. The graphs `empty` have no nodes."""
    rows = [
        {"edge_index": [], "num_nodes": int(i not in empty), "y": y} | {k: v[i] for k, v in (columns or {}).items()}
        for i, y in enumerate(labels)
    ]
    config, data = opened(
        write_files(".", {"g.jsonl": "\n".join(map(json.dumps, rows))}) / "g.jsonl", task="multiclass", **changes
    )
    return [{part: list(map(int, ids)) for part, ids in split.ids(data).items()} for split in split_data(data, config)]


def test_holdout_is_stratified_and_depends_on_its_own_seed_only():
    labels = [0] * 160 + [1] * 40
    (split,) = splits_of(labels)
    assert [np.bincount(np.take(labels, ids)).tolist() for ids in split.values()] == [[128, 32], [16, 4], [16, 4]]
    assert splits_of(labels, seed=5) == [split] != splits_of(labels, split__seed=5)


@given(
    sizes=st.lists(st.integers(1, 12), min_size=2, max_size=6).filter(lambda s: sum(s) >= 6),
    seed=seeds,
    method=st.sampled_from(["holdout", "kfold"]),
)
def test_any_class_sizes_give_a_partition(sizes, seed, method):
    labels = np.repeat(range(len(sizes)), sizes).tolist()
    folds = splits_of(labels, split={"method": method, "seed": seed, "num_folds": 3})
    for fold in folds:
        assert all(fold.values())
        assert sorted(i for ids in fold.values() for i in ids) == list(range(len(labels)))
    assert method == "holdout" or sorted(i for fold in folds for i in fold["test"]) == list(range(len(labels)))


def test_a_tiny_class_gets_a_warning_and_stays_in_training(caplog):
    (split,) = splits_of([0] * 20 + [1] * 20 + [2])
    assert 40 in split["train"]
    assert "too few graphs to stratify, so some splits lack them: 2 (1)" in caplog.text


@given(seed=seeds, count=st.integers(6, 25), method=st.sampled_from(["group", "kfold"]))
def test_no_group_straddles_parts(seed, count, method):
    groups = np.random.default_rng(seed).permutation(np.arange(60) % count).tolist()
    for fold in splits_of(
        [0, 1] * 30, {"subject": groups}, split={"method": method, "column": "subject", "num_folds": 3}
    ):
        members = [{groups[i] for i in ids} for ids in fold.values()]
        assert all(members)
        assert sum(map(len, members)) == count


def test_a_column_names_the_parts():
    keys = {"split": {"method": "column", "column": "Part"}}
    assert splits_of([0, 1] * 2, {"part": ["Train", "valid", "TEST", "train"]}, **keys) == [
        {"train": [0, 3], "val": [1], "test": [2]}
    ]
    with pytest.raises(InputError, match=r"'spare' in .*row 2"):
        splits_of([0, 1] * 2, {"part": ["train", "spare", "test", "val"]}, **keys)


@pytest.mark.parametrize(
    "files",
    [
        {"s": '{"train": ["5", "0", "1"], "val": ["3", "2"], "test": ["4"]}'},
        {"s": '[{"test": [4], "model_selection": [{"train": [5, 1, 0], "validation": [2, 3]}]}]'},
        {"s/train.csv": "5\n1\n0\n", "s/valid.csv": "3\n2\n", "s/test.csv": "4\n"},
    ],
)
def test_files_count_positions_before_any_graph_is_dropped(files):
    write_files(".", files)
    assert splits_of([0, 1] * 3, empty=[1], split={"method": "file", "path": "s"}) == [
        {"train": [0, 5], "val": [2, 3], "test": [4]}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"train": ["0", "1"], "val": ["2"], "test": ["1"]}', r"overlap.*1 \(in train and test\)"),
        ('{"train": ["0", "x"], "val": ["2"], "test": ["1"]}', "1 unknown id: x"),
        ('[{"test": [-1], "model_selection": [{"train": [0], "validation": [2]}]}]', "unknown position"),
        ('{"train": ["0"], "val": ["2"], "test": []}', "no test graphs"),
        ("[1, 2]", "not a split"),
    ],
)
def test_bad_split_files(content, message):
    write_files(".", {"s.json": content})
    with pytest.raises(InputError, match=message):
        splits_of([0, 1] * 2, split={"method": "file", "path": "s.json"})


def test_a_separate_test_file_is_the_whole_test_set(command):
    graphs = rings_and_stars(30)
    (write_jsonl("a.jsonl", graphs[:20], id=range(20)), write_jsonl("b.jsonl", graphs[20:], id=range(10)))
    command("train", "dataset.path=a.jsonl", "dataset.test_path=b.jsonl", "epochs=1", "out=run")
    split = read_json("run/split.json")
    assert (split["test"], len(split["train"]), len(split["val"])) == ([f"test/{i}" for i in range(10)], 18, 2)


def test_a_study_averages_repeats_then_folds_and_a_fold_alone_is_the_same(command):
    shared = [
        "train",
        f"dataset.path={write_jsonl('g.jsonl', rings_and_stars())}",
        "epochs=2",
        "split=kfold",
        "split.num_folds=3",
        "device=cpu",
        "engine=reference",
    ]
    command(*shared, "repeats=2", "out=study")
    losses = np.array(
        [[read_json(f"study/fold_{k}_repeat_{r}/metrics.json")["test"]["loss"] for r in range(2)] for k in range(3)]
    )
    metrics = read_json("study/metrics.json")
    assert (metrics["test"]["loss"], metrics["test_std"]["loss"]) == pytest.approx(
        (losses.mean(), losses.mean(1).std(ddof=1))
    )
    assert read_json("study/fold_1_repeat_0/split.json") == read_json("study/fold_1_repeat_1/split.json")
    assert command("evaluate", "study", "--json").json == metrics
    command(*shared, "split.fold=1", "seed=1", "out=alone")
    command(*shared, "repeats=2", "jobs=2", "num_workers=1", "out=parallel")
    assert read_rows("alone/predictions.csv") == read_rows("study/fold_1_repeat_1/predictions.csv")
    assert read_json("parallel/metrics.json") == metrics


def test_jobs_share_the_cores(monkeypatch):
    from samples import config_of

    from graphtrain.commands import jobs

    monkeypatch.setattr(jobs, "available_cores", lambda: 8)
    assert [jobs.with_threads(config_of(), side_by_side).threads for side_by_side in (1, 3, 20)] == [8, 2, 1]


def test_a_failed_fold_fails_the_study(command, monkeypatch):
    from graphtrain.commands import run

    def fail_one(job, folder, finish=run.finish):
        return 1 / 0 if job.config.split.fold == 1 else finish(job, folder)

    monkeypatch.setattr(run, "finish", fail_one)
    outcome = command(
        "train",
        f"dataset.path={write_jsonl('g.jsonl', rings_and_stars())}",
        "epochs=1",
        "split=kfold",
        "split.num_folds=3",
        "out=study",
        status=1,
    )
    assert "fold_1: ZeroDivisionError" in outcome.err
    assert [read_json(f"study/{name}/status.json")["state"] for name in (".", "fold_1", "fold_2")] == [
        "failed",
        "failed",
        "finished",
    ]
    assert not Path("study/metrics.json").exists()
