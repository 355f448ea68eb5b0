"""Graphs with types, against PyG's collation of the same graphs padded with empty types."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import dataset_of, probabilities, read_rows, run_of, seeds, write_files
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import GraphConv, HeteroConv
from torch_geometric.transforms import ToUndirected

import graphtrain
from graphtrain.data import batching
from graphtrain.data.batching import GraphDataset, PackedLoader
from graphtrain.errors import InputError
from graphtrain.presets import choices

WIDTHS = {"author": 2, "paper": 4, "venue": 1}
RELATIONS = {
    ("author", "writes", "paper"): 2,
    ("paper", "cites", "paper"): 0,
    ("paper", "to", "venue"): 1,
    ("venue", "to", "author"): 3,
}


def typed_graphs(seed, count=8, padded=False, relations=RELATIONS):
    """Sorted edges and 0/1 features, which cleaning and scaling leave alone. Graph 1 has one type, 3 all."""
    random, graphs = np.random.default_rng(seed), []

    def flags(*shape):
        return torch.tensor(random.integers(2, size=shape), dtype=torch.float)

    for i in range(count):
        sizes = dict(zip(WIDTHS, random.integers(2 if i == 3 else 0, 4, size=3) * (i != 1), strict=True))
        sizes[list(WIDTHS)[i % 3]] += 1
        graph = HeteroData(y=torch.tensor([i % 2]))
        for name, width in WIDTHS.items():
            if sizes[name] or padded:
                graph[name].x = flags(sizes[name], width)
        for key, width in relations.items():
            edges = np.argwhere(random.random((sizes[key[0]], sizes[key[2]])) < (1 if i == 3 else 0.4))
            if len(edges) or padded:
                graph[key].edge_index = torch.tensor(edges.T.copy())
                if width:
                    graph[key].edge_attr = flags(len(edges), width)
        graphs.append(graph)
    return graphs


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert found.metadata() == expected.metadata()
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


@given(
    seed=seeds,
    indices=st.lists(st.integers(0, 7), min_size=1, max_size=10),
    follow=st.lists(st.sampled_from(["x", "edge_index", "edge_attr", "y"]), unique=True),
    exclude=st.lists(st.sampled_from(["edge_attr", "y"]), unique=True),
    spilled=st.booleans(),
)
def test_a_batch_equals_pygs_on_graphs_padded_with_empty_types(seed, indices, follow, exclude, spilled):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "RESIDENT_BYTES", 0 if spilled else 10**9)
        dataset = run_of(typed_graphs(seed), "model=hetero", model__hidden=4, model__layers=1).graphs
    (found,) = PackedLoader(dataset, [np.array(indices)], follow_batch=follow, exclude_keys=exclude)
    padded = typed_graphs(seed, padded=True)
    expected = Batch.from_data_list([padded[i] for i in indices], follow, exclude)
    assert_same(found, expected)
    assert found.num_graphs == len(indices)
    for ours, theirs in zip(found.to_data_list(), expected.to_data_list(), strict=True):
        assert_same(ours, theirs)


def test_a_layer_is_pygs_heteroconv_on_the_relations_and_their_reverses():
    relations = dict.fromkeys([("author", "writes", "paper"), ("paper", "to", "venue")], 0)
    run = run_of(typed_graphs(0, relations=relations), "model=hetero", model__hidden=8)
    ours, batch = run.engine.network.blocks[0].conv, run.graphs.batch(np.arange(8))
    both_ways = Batch.from_data_list([ToUndirected()(g) for g in typed_graphs(0, padded=True, relations=relations)])
    keys = [key for a, name, b in sorted(relations) for key in ((a, name, b), (b, f"rev_{name}", a))]
    theirs = {key: GraphConv(8, 8, bias=False) for key in keys}
    for conv, own in zip(theirs.values(), ours.convs, strict=True):
        conv.lin_rel.weight.data = own.nn.weight.data
        conv.lin_root.weight.data.zero_()
    x = {name: torch.randn(batch[name].num_nodes, 8) for name in WIDTHS}
    heard = HeteroConv(theirs)(x, both_ways.edge_index_dict)
    expected = torch.cat([root(x[name]) + heard[name] for root, name in zip(ours.roots, WIDTHS, strict=True)])
    found = ours(
        torch.cat(list(x.values())), [len(part) for part in x.values()], [batch[key] for key in sorted(relations)]
    )
    torch.testing.assert_close(found, expected)

    # Reverses that the data has already are not added again.
    undirected = run_of([ToUndirected()(g) for g in typed_graphs(0, relations=relations)], "model=hetero")
    assert len(undirected.engine.network.blocks[0].conv.convs) == 4


@pytest.mark.parametrize("pool", choices("pool"))
def test_a_graph_that_lacks_types_scores_the_same_alone(pool):
    graphs = typed_graphs(1, 12)
    assert any(len(graph.node_types) == 1 for graph in graphs)
    run = run_of(graphs, "model=hetero", f"pool={pool}", model__norm="graph", model__virtual_node=True)
    together, features = run.logits(np.arange(12)), run.blueprint.features
    for i, graph in enumerate(graphs):
        alone = GraphDataset(dataset_of([graph], task="link").graphs, np.arange(1), run.data.table[:1], features)
        assert run.engine.infer(alone, np.arange(1), run.config.eval).logits[0] == pytest.approx(together[i], abs=1e-4)


@pytest.mark.parametrize("model", ["hetero", "gine"])
def test_heterodata_trains_and_predicts_from_python(model):
    graphs = typed_graphs(1, 30)
    run = graphtrain.train(graphs, model=model, epochs=1)
    trained, expected = graphtrain.load(run.path), probabilities(run.path / "predictions.csv")
    together = trained.predict(graphs)
    for graph, p in expected.items():
        assert together.loc[int(graph), "p_1"] == pytest.approx(p[1], abs=1e-5)
    lone = next(i for i, graph in enumerate(graphs) if len(graph.node_types) == 1)
    assert trained.predict(graphs[lone]).loc[0, "p_1"] == pytest.approx(together.loc[lone, "p_1"], abs=1e-5)


def test_types_that_training_did_not_see_are_left_out_and_counted():
    graphs = typed_graphs(0, 20)
    trained, extended = graphtrain.load(graphtrain.train(graphs, model="hetero", epochs=1).path), graphs[3].clone()
    extended["robot"].x, extended["robot", "writes", "paper"].edge_index = torch.ones(2, 2), torch.tensor([[0], [1]])
    with pytest.warns(UserWarning, match="did not see their type or relation: 2 nodes, 1 edge"):
        found = trained.predict(extended)
    assert found["p_1"][0] == pytest.approx(trained.predict(graphs[3])["p_1"][0], abs=1e-6)


@pytest.mark.parametrize(
    ("key", "name", "value", "reason"),
    [
        (("paper", "cites", "paper"), "edge_index", torch.tensor([[0], [9]]), "paper-cites-paper leads to paper 9"),
        (("paper", "has", "topic"), "edge_index", torch.tensor([[0], [0]]), "leads to topic 0, but .* it has 0"),
        ("venue", "x", torch.zeros(9, 5), "features of its venue have the widths"),
        ("venue", "x", torch.full((9, 1), torch.nan), "venue::x.0. is NaN"),
    ],
)
def test_invalid_heterodata_is_named(key, name, value, reason):
    graphs = typed_graphs(0)
    graphs.append(graphs[3].clone())
    graphs[-1][key][name] = value
    with pytest.raises(InputError, match=f"item 8.*{reason}"):
        dataset_of(graphs)


def write_tables(kinds=("user", "item"), shared_ids=False, ends="source_type,target_type"):
    """The label is whether the user bought or viewed. Odd graphs have no price, and every third no item."""
    nodes, edges, graphs = (
        ["graph_id,node_id,node_type,age,price"],
        [f"graph_id,source,target,edge_type,{ends}"],
        ["graph_id,label"],
    )
    for i in range(40):
        item = 1 if shared_ids else 7
        graphs.append(f"{i},{i % 2}")
        nodes += [f"{i},1,{kinds[0]},{20 + i // 2},", f"{i},2,{kinds[0]},30,"]
        edges.append(f"{i},1,2,{5 + i % 2},{kinds[0]},{kinds[0]}")
        if i % 3:
            nodes.append(f"{i},{item},{kinds[1]},,{i // 2}.5")
            edges.append(f"{i},2,{item},7,{kinds[0]},{kinds[1]}")
    return write_files(
        "data", {"nodes.csv": "\n".join(nodes), "edges.csv": "\n".join(edges), "graphs.csv": "\n".join(graphs)}
    )


@pytest.mark.parametrize("shared_ids", [False, True])
def test_tables_give_each_type_its_own_features(shared_ids):
    batch = run_of(write_tables(shared_ids=shared_ids), "model=hetero").graphs.batch(np.arange(3))
    assert {name: batch[name].x.shape for name in batch.node_types} == {"item": (2, 1), "user": (6, 1)}
    assert batch["item"].batch.tolist() == [1, 2]
    assert batch["item", "7", "user"].edge_index[0].tolist() == [0, 1]
    assert batch["user"].batch[batch["item", "7", "user"].edge_index[1]].tolist() == [1, 2]


def test_types_in_a_column_of_another_name_or_only_at_the_ends_of_edges(command):
    data = write_tables(shared_ids=True)
    expected = run_of(data, "model=hetero").graphs.batch(np.arange(9))
    (data / "nodes.csv").write_text((data / "nodes.csv").read_text().replace("node_type", "kind"))
    assert_same(run_of(data, "model=hetero", dataset__node_type="kind").graphs.batch(np.arange(9)), expected)
    command("train", f"dataset.path={data}", "model=hetero", "dataset.node_type=kind", "epochs=1", "out=run")
    command("predict", "run", data, "--out", "kind.csv")
    (data / "nodes.csv").write_text((data / "nodes.csv").read_text().replace("kind", "sort"))
    command("predict", "run", data, "--out", "sort.csv", "dataset.node_type=sort")
    assert read_rows("kind.csv") == read_rows("sort.csv")

    (data / "nodes.csv").unlink()
    bare = run_of(data, "model=hetero").graphs.batch(np.arange(9))
    torch.testing.assert_close((bare.edge_index_dict, bare.batch_dict), (expected.edge_index_dict, expected.batch_dict))


def test_integer_features_are_categories_and_missing_features_are_refused():
    graphs = typed_graphs(0, 20)
    for graph in graphs:
        if "venue" in graph.node_types:
            graph["venue"].x = 5 * graph["venue"].x.long()
    assert run_of(graphs, "model=hetero").blueprint.features.types.nodes["venue"].categories == {
        "venue::x[0]": ["0", "5"]
    }
    trained = graphtrain.load(graphtrain.train(graphs, model="hetero", epochs=1).path)
    del graphs[3]["author", "writes", "paper"].edge_attr
    with pytest.raises(InputError, match="needs the edge features author-writes-paper"):
        trained.predict(graphs[3])


def test_shared_ids_without_the_types_of_the_ends_get_advice():
    with pytest.raises(InputError, match="source_type and target_type"):
        dataset_of(write_tables(shared_ids=True, ends="a,b"))


def test_numbered_types_are_categories_for_every_model_except_in_older_configs():
    data = write_tables(kinds=(3, 4))
    assert run_of(data, "model=rgcn").blueprint.features.node.categories == {"node_type": ["3", "4"]}
    assert "node_type" in run_of(data, dataset__node_type=None).blueprint.features.node.numbers


def test_the_command_learns_from_relations_and_its_run_is_like_any_other(command):
    data = write_tables()
    assert "user -5-> user" in command("train", f"dataset.path={data}", "model=hetero", "epochs=15", "out=run").err
    assert command("evaluate", "run", "--json").json["test"]["accuracy"] == 1
    command("predict", "run/model.safetensors", data, "--out", "p.csv")
    assert [row["prediction"] for row in read_rows("p.csv")] == ["0", "1"] * 20
    assert Path("run/report.html").is_file()
    assert "node_typo" in command("train", f"dataset.path={data}", "dataset.node_type=node_typo", status=2).err
