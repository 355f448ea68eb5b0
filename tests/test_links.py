"""Link prediction: what is hidden, what is drawn, and what is reported, against NetworkX and scikit-learn."""

import json
from collections import Counter
from itertools import combinations, permutations
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import awkward_graphs, read_json, read_rows, run_of, seeds, write_files
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import OneHotDegree
from torch_geometric.utils import from_networkx

import graphtrain
from graphtrain.commands import missing_links
from graphtrain.data.links import Adjacency
from graphtrain.errors import InputError
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.statistics import ranking_by_group


def pairs_of(index):
    return [tuple(pair) for pair in index.T.tolist()]


def unordered(index):
    return {frozenset(pair) for pair in pairs_of(index)}


def random_graphs(seed, count, sizes=(8, 25)):
    random = np.random.default_rng(seed)
    return [
        nx.gnp_random_graph(int(random.integers(*sizes)), random.uniform(0.05, 0.95), seed=int(random.integers(10**9)))
        for _ in range(count)
    ]


def bare(graph):
    return Data(edge_index=from_networkx(graph).edge_index, num_nodes=len(graph))


@given(seed=seeds, directed=st.booleans(), negatives=st.integers(1, 3), epoch_seed=st.none() | seeds)
def test_hidden_edges_are_out_of_sight_and_negatives_are_no_edges(seed, directed, negatives, epoch_seed):
    graphs = [*awkward_graphs(seed, 6), *map(bare, [nx.complete_graph(4), nx.path_graph(12)])]
    graphs = [Data(edge_index=g.edge_index, num_nodes=g.num_nodes) for g in graphs]
    run = run_of(graphs, task="link", dataset__directed=directed, link__hidden_share=0.3, link__negatives=negatives)
    batch = run.graphs.batch(np.arange(8), epoch_seed=epoch_seed)
    assert torch.equal(batch.batch[batch.edge_label_index], batch.edge_label_index_batch.expand(2, -1))
    parts = batch.to_data_list()
    again = Batch.from_data_list(
        [Data(**{k: v for k, v in p if k in batch._slice_dict}) for p in parts], ["edge_label_index"]
    )
    torch.testing.assert_close(again.to_dict(), batch.to_dict())

    for i, (whole, seen) in enumerate(zip(graphs, parts, strict=True)):
        hidden, drawn = (seen.edge_label_index[:, seen.edge_label == label] for label in (1, 0))
        assert unordered(seen.edge_index) == unordered(whole.edge_index) - unordered(hidden)
        assert unordered(hidden) <= unordered(whole.edge_index)
        assert not directed or set(pairs_of(hidden)) <= set(pairs_of(whole.edge_index))
        assert not unordered(drawn) & unordered(whole.edge_index)
        assert len(unordered(seen.edge_label_index)) == (1 + negatives) * hidden.shape[1] == len(seen.edge_label)
        assert all(a != b for a, b in pairs_of(seen.edge_label_index))
        alone = run.graphs.batch(np.array([i]), epoch_seed=epoch_seed)
        assert torch.equal(alone.edge_label_index, seen.edge_label_index)
    assert [len(parts[i].edge_label) for i in (1, 6, 7)] == [0, 0, 3 * (1 + negatives)]


def test_the_degree_and_the_walks_are_those_of_the_edges_in_view():
    graphs = list(map(bare, random_graphs(0, 6)))
    run = run_of(graphs, task="link", model__random_walk_steps=3, link__hidden_share=0.3)
    batch, features = run.graphs.batch(np.arange(6)), run.blueprint.features
    visible = [Data(edge_index=part.edge_index, num_nodes=part.num_nodes) for part in batch.to_data_list()]
    plain = features.encode(features.prepare(run_of(visible, task="link").data.graphs, None), Counter())
    assert np.array_equal(batch.x, plain.x.dense(np.arange(batch.num_nodes)))


def test_pairs_are_fresh_each_epoch_fixed_for_scoring_and_drawn_evenly(monkeypatch):
    run = run_of([bare(nx.path_graph(5))] * 3, task="link", link__hidden_share=0.5, link__negatives=2, epochs=3)
    batch, met = run.graphs.batch, []
    monkeypatch.setattr(run.graphs, "batch", lambda *arguments: met.append(batch(*arguments)) or met[-1])
    run.fit(Checkpoint())
    drawn = [frozenset(map(str, (pairs_of(part.edge_label_index) for part in each.to_data_list()))) for each in met]
    assert (len(set(drawn[0::2])), len(set(drawn[1::2]))) == (3, 1)

    counts = Counter(
        pair for seed in range(600) for pair in pairs_of(batch(np.arange(1), epoch_seed=seed).edge_label_index)
    )
    assert counts == pytest.approx({(a, b): 300 if b == a + 1 else 400 for a, b in combinations(range(5), 2)}, abs=40)


def test_pair_features_and_free_pairs_are_networkxs():
    graphs = random_graphs(1, 5)
    whole, adjacency = (
        nx.disjoint_union_all(graphs),
        Adjacency(run_of(list(map(bare, graphs)), task="link").data.graphs),
    )
    ends = np.hstack(list(adjacency.all_free(37)))
    free = nx.disjoint_union_all(map(nx.complement, graphs))
    assert sorted(pairs_of(ends)) == sorted(tuple(sorted(pair)) for pair in free.edges)
    pairs, walks = pairs_of(ends), np.linalg.matrix_power(nx.to_numpy_array(whole), 3)
    expected = [
        [
            *np.log1p(
                [
                    len(nx.common_neighbors(whole, a, b)),
                    allocation,
                    walks[a, b],
                    *sorted([whole.degree[a], whole.degree[b]]),
                ]
            ),
            jaccard,
        ]
        for (a, b, allocation), (*_, jaccard) in zip(
            nx.resource_allocation_index(whole, pairs), nx.jaccard_coefficient(whole, pairs), strict=True
        )
    ]
    assert adjacency.features(ends) == pytest.approx(np.array(expected), abs=1e-5)


@given(seed=seeds)
def test_scores_by_graph_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    scores, positive, groups = random.integers(4, size=30) / 4, random.random(30) < 0.5, random.integers(5, size=30)
    found = ranking_by_group(scores, positive, groups, 6)
    for name, reference in (("auroc", roc_auc_score), ("average_precision", average_precision_score)):
        expected = [
            reference(positive[own], scores[own]) if len(set(positive[own])) == 2 else np.nan
            for own in (groups == i for i in range(6))
        ]
        assert found[name] == pytest.approx(expected, nan_ok=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("directed", [False, True])
def test_nothing_can_be_learned_from_random_graphs(directed):
    random, graphs = np.random.default_rng(0), []
    for i in range(300):
        graph = bare(
            nx.gnp_random_graph(int(random.integers(8, 25)), random.uniform(0.05, 0.95), seed=i, directed=directed)
        )
        # As users do. With the degree of the whole graph, a model could count the edges that each node lacks.
        graph.x = torch.randn(graph.num_nodes, 2)
        graphs.append(OneHotDegree(25)(graph))
    overrides = {"split.test": 0.4, "link.hidden_share": 0.2, "model.hidden": 32, "model.random_walk_steps": 2}
    test = graphtrain.train(graphs, task="link", model="gin", epochs=8, overrides=overrides).metrics["test"]
    assert [test["auroc"], test["auroc_by_graph"]] == pytest.approx([0.5, 0.5], abs=0.04)


def test_features_that_follow_from_the_edges_are_left_out():
    pytest.importorskip("rdkit")
    molecules = write_files(".", {"m.csv": "smiles\nCCCCO\nc1ccccc1N\nCC(C)CN\n"}) / "m.csv"
    assert set(run_of(molecules, task="link").blueprint.features.node.names) == {"atomic_number", "charge", "radicals"}
    graphs = random_graphs(0, 20)
    for graph in graphs:
        for node, degree in graph.degree:
            graph.add_node(node, size=degree / 7, pagerank=node / 2, mass=node / 3)
    assert run_of(graphs, task="link").blueprint.features.node.names == ["mass"]


def test_a_degree_with_empty_cells_is_left_out_and_a_weighted_one_is_suspect(caplog):
    graphs, random = random_graphs(0, 20), np.random.default_rng(0)
    for graph in graphs:
        nx.set_edge_attributes(graph, {edge: random.uniform(1, 2) for edge in graph.edges}, "weight")
        for node, degree in list(graph.degree)[1:]:
            graph.add_node(node, size=degree, strength=graph.degree(node, "weight"), degree=["BSc", "PhD"][node % 2])
    assert run_of(graphs, task="link", dataset__categorical=["degree"]).blueprint.features.node.names == [
        "strength",
        "degree",
    ]
    assert "closely with the degree: strength." in caplog.text


@pytest.mark.parametrize("directed", [False, True])
def test_pairs_keep_to_the_types_that_training_joins(directed):
    random, graphs = np.random.default_rng(0), []
    for _ in range(20):
        graph, kinds = nx.DiGraph() if directed else nx.Graph(), random.choice(["user", "item", "tag"], 12).tolist()
        graph.add_nodes_from((i, {"node_type": kind}) for i, kind in enumerate(kinds))
        joinable = [(a, b) for a, b in permutations(graph, 2) if kinds[a] == "user" and kinds[b] != "tag"]
        graph.add_edges_from(pair for pair in joinable if random.random() < 0.3)
        graphs.append(graph)
    run = graphtrain.train(graphs, task="link", epochs=1, overrides={"link.hidden_share": 0.5})
    found, same = (
        graphtrain.load(run.path).predict(graphs, overrides={"link.top_k": 999}),
        tuple if directed else frozenset,
    )
    for i, graph in enumerate(graphs):
        kinds, taken = graph.nodes(data="node_type"), graph.to_undirected()
        free = {
            same((a, b))
            for a, b in permutations(graph, 2)
            if kinds[a] == "user" and kinds[b] != "tag" and not taken.has_edge(a, b)
        }
        proposed = found[found["id"] == str(i)][["source", "target"]].astype(int).to_numpy().tolist()
        assert Counter(map(same, proposed)) == Counter(free)
        for row in read_rows(run.path / "predictions.csv"):
            pair = int(row["source"]), int(row["target"])
            assert row["id"] != str(i) or (graph.has_edge(*pair) if row["label"] == "1" else same(pair) in free)


def write_cliques(folder, graphs):
    """No table of graphs, and so no labels."""
    rows = [f"{name},n{a},n{b}" for name, graph in graphs.items() for a, b in graph.edges]
    nodes = [f"{name},n{node}" for name, graph in graphs.items() for node in graph]
    return write_files(
        folder,
        {
            "edges.csv": "\n".join(["graph_id,source,target", *rows]),
            "nodes.csv": "\n".join(["graph_id,node_id", *nodes]),
        },
    )


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("links")
    graphs = {f"g{i}": nx.ring_of_cliques(3 + i % 3, 4 + i % 4) for i in range(36)}
    data = write_cliques(folder / "data", graphs | {"full": nx.complete_graph(4), "dot": nx.empty_graph(1)})
    settings = [f"dataset.path={data}", "task=link", "epochs=12", "batch_size=8", "split=kfold", "split.num_folds=2"]
    assert "common_neighbours_auroc" in command("train", *settings, f"out={folder / 'study'}").out
    return folder / "study", graphs


def test_the_reported_scores_are_those_of_the_written_pairs(command, trained):
    run, graphs = trained[0] / "fold_0", trained[1]
    rows, test = (
        [row for row in read_rows(run / "predictions.csv") if row["split"] == "test"],
        read_json(run / "metrics.json")["test"],
    )

    def scored(rows, metric, column):
        return metric([int(row["label"]) for row in rows], [float(row[column]) for row in rows])

    by_graph = [row for row in read_rows(run / "graph_scores.csv") if row["split"] == "test"]
    assert [row["id"] for row in by_graph] == read_json(run / "split.json")["test"]
    for name, metric in (("auroc", roc_auc_score), ("average_precision", average_precision_score)):
        for prefix, column in (("", "p_link"), ("common_neighbours_", "common_neighbours")):
            assert test[prefix + name] == pytest.approx(scored(rows, metric, column), abs=1e-6)
            each = {
                g: scored([row for row in rows if row["id"] == g], metric, column) for g in {row["id"] for row in rows}
            }
            assert {row["id"]: float(row[prefix + name]) for row in by_graph if row["pairs"] != "0"} == pytest.approx(
                each
            )
            assert test[f"{prefix}{name}_by_graph"] == pytest.approx(np.mean(list(each.values())))
    assert test["auroc"] > 0.9

    for name in {row["id"] for row in rows}:
        own = [(int(row["source"][1:]), int(row["target"][1:]), row) for row in rows if row["id"] == name]
        visible = nx.restricted_view(graphs[name], [], [(a, b) for a, b, _ in own])
        for a, b, row in own:
            assert int(row["label"]) == graphs[name].has_edge(a, b)
            assert int(row["common_neighbours"]) == len(set(visible[a]) & set(visible[b]))
    again = command("evaluate", run, "eval.mode=accumulate", "eval.batch_size=1", "--json").json
    assert again["test"] == pytest.approx(test, abs=2e-3)


def test_predict_names_the_missing_links_in_the_users_ids(command, trained, monkeypatch):
    gap = nx.ring_of_cliques(3, 6)
    gap.remove_edge(9, 10)
    data = write_cliques(
        "new",
        {
            "full": nx.complete_graph(3),
            "gap": gap,
            "bad": nx.path_graph(2),
            "dot": nx.empty_graph(1),
            "path": nx.path_graph(3),
        },
    )
    with (data / "edges.csv").open("a") as file:
        file.write("\nbad,n0,nowhere\n")
    assert "left to join: 2 graphs" in command("predict", trained[0], data, "--out", "p.csv", "link.top_k=3").err
    rows = read_rows("p.csv")
    assert list(rows[0]) == ["id", "source", "target", "p_link", "status"]
    assert [row["id"] for row in rows] == ["gap", "gap", "gap", "bad", "path"]
    assert [{row["source"], row["target"]} for row in (rows[0], rows[4])] == [{"n9", "n10"}, {"n0", "n2"}]
    assert "nowhere" in rows[3]["status"]

    monkeypatch.setattr(missing_links, "_PAIRS_AT_ONCE", 7)
    command("predict", trained[0], data, "--out", "all.csv", "link.top_k=1000", "batch_size=1")
    everything = [row for row in read_rows("all.csv") if row["id"] == "gap"]
    assert len(everything) == nx.complement(gap).number_of_edges()
    best = sorted((float(row["p_link"]) for row in everything), reverse=True)[:3]
    assert [float(row["p_link"]) for row in rows[:3]] == pytest.approx(best, abs=1e-4)


def test_each_format_keeps_its_own_node_ids(trained):
    model, path = graphtrain.load(trained[0] / "fold_0"), nx.path_graph(["ann", "bo", "cy"])
    nx.write_gml(path, "g.gml")
    nx.write_graphml(path, "g.graphml")
    Path("g.jsonl").write_text(json.dumps({"edge_index": [[0, 1, 1, 2], [1, 0, 2, 1]], "num_nodes": 3}))
    write_files("tu", {"X_A.txt": "2,3\n3,2\n3,4\n4,3\n", "X_graph_indicator.txt": "1\n2\n2\n2\n"})
    for source, ends in (
        (path, "ann cy"),
        ("g.gml", "ann cy"),
        ("g.graphml", "ann cy"),
        ("g.jsonl", "0 2"),
        ("tu", "2 4"),
    ):
        assert model.predict(source)[["source", "target"]].to_numpy().tolist() == [ends.split()]
    assert model.predict(nx.complete_graph(3)).empty


def test_a_study_of_links_is_reported_and_compared_with_common_neighbours(command, trained):
    metrics = read_json(trained[0] / "metrics.json")
    baseline = metrics["test"]["common_neighbours_auroc"]
    assert f"common neighbours: {baseline:.3f}" in (trained[0] / "report.html").read_text()
    assert f"{baseline:.4f}" in command("compare", trained[0], "--out", "table").out


def test_workers_draw_the_same_pairs():
    graphs = list(map(bare, random_graphs(0, 8)))
    first, second = (
        run_of(graphs, task="link", epochs=2, batch_size=4, num_workers=n).fit(Checkpoint()) for n in (0, 1)
    )
    assert [row["train_loss"] for row in first.history] == [row["train_loss"] for row in second.history]


def test_graphs_with_nothing_to_hide_are_refused():
    with pytest.raises(InputError, match="nothing to score"):
        run_of([bare(nx.complete_graph(n)) for n in (1, 3, 4)], task="link")
