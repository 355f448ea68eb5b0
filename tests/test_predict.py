"""`predict`, `inspect` and the Python API."""

import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from samples import awkward_graphs, probabilities, read_json, read_rows, rings_and_stars, write_jsonl
from torch_geometric.data import Data

import graphtrain


def write_tables(folder, graphs, colours=("red", "007")):
    Path(folder).mkdir()
    nodes = [(f"={i}", n, *x, colours[n % 2]) for i, g in enumerate(graphs) for n, x in enumerate(g.x.tolist())]
    pl.DataFrame(nodes, ["graph_id", "node_id", "a", "b", "colour"], orient="row").write_csv(f"{folder}/nodes.csv")
    edges = [(f"={i}", *pair) for i, g in enumerate(graphs) for pair in g.edge_index.T.tolist()]
    pl.DataFrame(edges, ["graph_id", "src", "dst"], orient="row").write_csv(f"{folder}/edges.csv")
    labels = [(f"={i}", ["ring", "-star"][int(g.y)], int(g.y) * 10 + i % 3) for i, g in enumerate(graphs)]
    pl.DataFrame(labels, ["graph_id", "label", "dose"], orient="row").write_csv(f"{folder}/graphs.csv")
    return folder


@pytest.mark.parametrize("model", ["gin", "gat"])
def test_the_model_file_alone_scores_unlabelled_rearranged_data(command, model, monkeypatch):
    command(
        "train",
        f"dataset.path={write_tables('old', rings_and_stars())}",
        f"model={model}",
        "model.random_walk_steps=2",
        "epochs=2",
        "out=run",
    )
    expected = probabilities("run/predictions.csv")
    Path("new").mkdir()
    pl.read_csv("old/nodes.csv").select(
        "colour", pl.col("b").alias("B"), "a", "node_id", "graph_id", extra=1
    ).write_parquet("new/nodes.parquet")
    shutil.move("old/edges.csv", "new"), shutil.move("run/model.safetensors", "model.safetensors")
    shutil.rmtree("old"), shutil.rmtree("run")
    monkeypatch.setenv("GRAPHTRAIN_CACHE", "elsewhere")
    monkeypatch.setattr("graphtrain.data.graphs.BLOCK_SIZE", 100)

    command("predict", "model.safetensors", "new", "--out", "p.csv")
    found = probabilities("p.csv")
    assert list(read_rows("p.csv")[0]) == ["id", "prediction", "p_-star", "p_ring", "status"]
    assert list(found) == [f"'={i}" for i in range(60)]
    assert all(found[graph] == pytest.approx(p, abs=1e-5) for graph, p in expected.items())
    command("predict", "model.safetensors", "new", "--out", "p.parquet", "--embeddings")
    frame = pl.read_parquet("p.parquet")
    assert (frame["id"][0], set(frame["prediction"]) <= {"ring", "-star"}, frame.width) == ("=0", True, 5 + 64)


def test_unseen_categories_are_counted_and_missing_features_refused(command):
    graphs = rings_and_stars(20)
    command("train", f"dataset.path={write_tables('old', graphs)}", "epochs=1", "out=run")
    unseen = sum((graph.num_nodes + 1) // 2 for graph in graphs)
    # Only digits are left in the column, which must still be read as the category 007.
    assert (
        f"{unseen} cells of colour"
        in command("predict", "run", write_tables("new", graphs, ("8", "007")), "--out", "p.csv").err
    )
    assert (
        "needs the node features"
        in command("predict", "run", write_jsonl("g.jsonl", graphs), "--out", "q.csv", status=2).err
    )
    assert not Path("q.csv").exists()


def test_every_input_gets_a_row(command):
    Path("m.csv").write_text("smiles,y\n" + "CC,0\nCO,1\n" * 10)
    command("train", "dataset.path=m.csv", "epochs=1", "out=run")
    for content, statuses in (("CCO\nC1\nN\n", [True, False, True]), ("C1\n", [False])):
        Path("new.csv").write_text("smiles\n" + content)
        assert "1 have no score" in command("predict", "run", "new.csv", "--out", "p.csv", "--embeddings").out
        rows = read_rows("p.csv")
        assert (
            [row["status"] == "ok" for row in rows]
            == [bool(row["p_1"]) for row in rows]
            == [bool(row["embedding_63"]) for row in rows]
            == statuses
        )
    assert "is the input" in command("predict", "run", "new.csv", "--out", "new.csv", status=2).err


def test_a_study_predicts_with_the_mean_of_its_folds(command):
    data = write_jsonl("g.jsonl", rings_and_stars())
    command("train", f"dataset.path={data}", "epochs=1", "split=kfold", "split.num_folds=2", "out=study")
    for name in ("", "fold_0", "fold_1"):
        command("predict", f"study/{name}", data, "--out", f"p{name}.csv")
    mean, *folds = (np.array(list(probabilities(f"p{name}.csv").values())) for name in ("", "fold_0", "fold_1"))
    assert mean == pytest.approx(np.mean(folds, axis=0))


def test_the_threshold_is_saved_and_used(command):
    data = write_jsonl("g.jsonl", [graph for i, graph in enumerate(rings_and_stars(200)) if i % 2 == 0 or i % 10 == 1])
    command("train", f"dataset.path={data}", "epochs=1", "lr=0.001", "threshold=f1", "out=run")
    command("predict", "run", data, "--out", "p.csv")
    cut, rows = read_json("run/metrics.json")["thresholds"]["y"], read_rows("p.csv")
    assert (
        [row["prediction"] == "1" for row in rows]
        == [float(row["p_1"]) >= cut for row in rows]
        != [float(row["p_1"]) >= 0.5 for row in rows]
    )


def test_the_python_api_twice_in_one_process(command, capsys):
    graphs, folder, random_state, threads = (
        rings_and_stars(),
        Path.cwd(),
        torch.get_rng_state(),
        torch.get_num_threads(),
    )
    first, second = (
        graphtrain.train(
            graphs, model="gin", pool="add", epochs=3, threads=3, device="cpu", overrides={"model.hidden": 12}
        )
        for _ in range(2)
    )
    assert first.metrics == second.metrics == read_json(first.path / "metrics.json")
    assert first.path != second.path
    assert (Path.cwd(), torch.get_num_threads()) == (folder, threads)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capsys.readouterr() == ("", "")

    frame = graphtrain.load(first.path).predict(graphs, embeddings=True).set_index("id")
    assert list(frame.columns) == ["prediction", "p_0", "p_1", "status", *(f"embedding_{i}" for i in range(12))]
    assert all(
        frame.loc[graph, "p_1"] == pytest.approx(p[1], abs=1e-5)
        for graph, p in probabilities(first.path / "predictions.csv").items()
    )
    assert command("evaluate", first.path, "--json").json == first.metrics
    assert graphtrain.train("digits", epochs=1).metrics["data"]["graphs"] == 1797
    assert graphtrain.train(write_jsonl("g.jsonl", graphs), epochs=1).metrics["data"]["graphs"] == 60
    for wrong in ({"graphs": []}, {"graphs": 3}, {"modle": "gin"}):
        with pytest.raises(graphtrain.InputError):
            graphtrain.train(**wrong)


def test_multilabel_files_have_columns_for_each_task():
    graphs = awkward_graphs(0, 60, tasks=2)
    with warnings.catch_warnings(action="ignore"):
        run = graphtrain.train(graphs, epochs=1, class_weights="balanced", threshold="f1")
        frame = graphtrain.load(run.path).predict(graphs)
    rows = read_rows(run.path / "predictions.csv")
    assert list(rows[0]) == [
        "id",
        "split",
        *(f"{prefix}_y[{i}]" for prefix in ("label", "prediction", "p") for i in range(2)),
    ]
    assert [row["label_y[1]"] for row in rows] == [
        {0: "0", 1: "1"}.get(float(graphs[int(row["id"])].y[0, 1]), "") for row in rows
    ]
    assert [row["prediction_y[0]"] for row in rows] == [frame["prediction_y[0]"][int(row["id"])] for row in rows]


def test_inspect_finds_what_would_spoil_a_result(command):
    graphs = rings_and_stars(100)
    assert command("inspect", f"dataset.path={write_jsonl('clean.jsonl', graphs)}", "--json").json["warnings"] == []
    copies = [graph.clone() for graph in graphs]
    copies[0].y = 1 - copies[0].y
    for copy in copies:
        # The same graph with its nodes in reverse order.
        copy.x, copy.edge_index = copy.x.flip(0), copy.num_nodes - 1 - copy.edge_index
    said = command("train", f"dataset.path={write_jsonl('twice.jsonl', graphs + copies)}", "epochs=1").err
    assert "Warning: Identical graphs across splits" in said
    assert "Warning: Conflicting labels: 2 graphs (such as 0, 100)" in said

    for graph in graphs:
        graph.x[:, 1] = graph.y * 3.0
    said = command(
        "train",
        f"dataset.path={write_tables('leaky', graphs)}",
        "dataset.graph_features=[dose]",
        "split.test=0.01",
        "epochs=1",
    ).err
    assert all(
        words in said
        for words in ("node feature b gives the label away", "column dose gives the label", "test split has one class")
    )
    assert "feature a" not in said


def test_inspect_prints_a_batch_and_writes_nothing(command):
    Path("g.jsonl").write_text(
        "".join(f'{{"edge_index": [[0, 1], [1, 0]], "node_feat": [[0], [1]], "y": {i % 2}}}\n' for i in range(6))
    )
    printed = command("inspect", "dataset.path=g.jsonl", "--batch").out
    assert all(words in printed for words in ("[[0 1 2 3]\n [1 0 3 2]]", "[0 0 1 1]", "[0 2 4]"))
    assert os.listdir() == ["g.jsonl"]  # noqa: PTH208


def test_features_that_only_look_alike_are_refused():
    def graphs(x):
        return [Data(x=x.roll(i, 0), edge_index=torch.tensor([[0, 1], [1, 0]]), y=i % 2) for i in range(20)]

    with warnings.catch_warnings(action="ignore"):
        # PyG shifts labels that start at 1 when it makes them one-hot.
        with pytest.raises(graphtrain.InputError, match="needs the node features"):
            run = graphtrain.train(graphs(torch.tensor([1, 2, 3])), epochs=1)
            graphtrain.load(run.path).predict([Data(pos=torch.eye(4), edge_index=torch.tensor([[0, 1], [1, 0]]))])
        with pytest.raises(graphtrain.InputError, match="x of 3 values, but the data's has 4"):
            graphtrain.load(graphtrain.train(graphs(torch.eye(3)), epochs=1).path).predict(graphs(torch.eye(4)))


def test_spellings_of_a_category_match_and_a_bad_cell_costs_one_graph(command):
    graphs = rings_and_stars(20)
    command("train", f"dataset.path={write_tables('old', graphs, ('True', 'False'))}", "epochs=1", "out=run")
    nodes = Path(write_tables("new", graphs, ("true", "FALSE")), "nodes.csv")
    nodes.write_text(nodes.read_text() + "=19,99,abc,1,true\n")
    for name in ("old", "new"):
        command("predict", "run", name, "--out", f"{name}.csv")
    assert read_rows("new.csv")[:19] == read_rows("old.csv")[:19]
    assert "'abc' among numbers" in read_rows("new.csv")[19]["status"]


def test_a_folder_of_edges_alone_can_be_scored(command):
    Path(write_tables("set", rings_and_stars(20)), "nodes.csv").unlink()
    command("train", "dataset.path=set", "epochs=1", "out=run")
    Path("set/graphs.csv").unlink()
    assert "20 rows" in command("predict", "run", "set", "--out", "p.csv").out


def test_external_labels_are_matched_by_name(command):
    Path("m.csv").write_text("smiles,a,b\n" + "CC,0,1\nCO,1,0\nCN,1,1\n" * 10)
    command("train", "dataset.path=m.csv", "dataset.label=[a,b]", "epochs=3", "out=run")
    first, second = (
        command("evaluate", "run", "dataset.path=m.csv", f"dataset.label={order}", "--json").json
        for order in ("[a,b]", "[b,a]")
    )
    assert first == second
