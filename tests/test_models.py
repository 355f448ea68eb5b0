"""One contract for every model and pool in conf/."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import awkward_graphs, dataset_of, read_rows, rings_and_stars, run_of, write_files, write_jsonl
from torch_geometric.nn import GATConv
from torch_geometric.transforms import AddRandomWalkPE

from graphtrain.data.batching import GraphDataset
from graphtrain.data.structure import WALKS, with_random_walks
from graphtrain.errors import InputError
from graphtrain.presets import choices
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.runs.model_file import load_model, save_model

EVERYTHING = (
    "model.jumping_knowledge=true model.virtual_node=true model.feed_forward=true model.head_layers=2 "
    "model.random_walk_steps=3 model.residual=true model.dropout=0.05"
)
CASES = [
    *(f"model={name}" for name in choices("model")),
    *(
        f"model={name} {EVERYTHING} model.norm={norm}"
        for name, norm in zip(choices("model"), ["graph", "layer", "batch"] * 9, strict=False)
    ),
    *(f"pool={name}" for name in choices("pool")),
    "model=rgcn model.num_bases=2",
]


def relabelled(graph, random):
    new_place, copy = torch.tensor(random.permutation(graph.num_nodes)), graph.clone()
    copy.edge_index, copy.x = new_place[graph.edge_index], graph.x[new_place.argsort()]
    return copy


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.replace(EVERYTHING, "everything"))
def test_the_contract(case):
    # With a one-node graph, edgeless graphs, and a last batch of one graph.
    graphs = awkward_graphs(0, 9, classes=2)
    run = run_of(graphs, *case.split(), engine="reference", batch_size=8, epochs=60, lr=0.005, model__hidden=32)
    run.fit(Checkpoint())
    everything, engine, spec = np.arange(9), run.engine, run.config.eval
    logits = run.logits(everything)
    assert logits.argmax(1).tolist() == run.data.targets.tolist()

    def assert_unchanged(found, order=everything):
        assert run.data.task.probabilities(found) == pytest.approx(run.data.task.probabilities(logits[order]), abs=1e-5)

    for size in (1, 4):
        assert_unchanged(
            engine.infer(run.graphs, everything[::-1], spec.but(mode="accumulate", batch_size=size)).logits,
            everything[::-1],
        )
    shuffled = dataset_of([relabelled(graph, np.random.default_rng(1)) for graph in graphs])
    assert_unchanged(engine.infer(GraphDataset.of(shuffled, run.blueprint.features), everything, spec).logits)

    save_model(Path("model"), run.blueprint, engine.network)
    blueprint, engine.network = load_model(Path("model"), trust_code=False)
    assert blueprint == run.blueprint
    assert np.array_equal(run.logits(everything), logits)


@pytest.mark.parametrize("model", choices("model"))
def test_a_batch_of_one_node_trains_every_parameter_that_it_can(model):
    run = run_of(awkward_graphs(0), f"model={model}", engine="reference", batch_size=1, epochs=1, lr=1e-3)
    before = [parameter.detach().clone() for parameter in run.engine.network.parameters()]
    assert np.isfinite(run.fit(Checkpoint()).history[0]["train_loss"])
    assert not any(torch.equal(a, b) for a, b in zip(before, run.engine.network.parameters(), strict=True))


USES = {
    "gcn": {"edge_weight"},
    "graphconv": {"edge_weight"},
    "rgcn": {"edge_type"},
    "gin": set(),
    "sage": set(),
    "mlp": set(),
}


@pytest.mark.parametrize("model", choices("model"))
def test_edge_inputs_are_used_or_said_to_be_unused(model, caplog):
    caplog.set_level("INFO", "graphtrain")
    run = run_of(awkward_graphs(0), f"model={model}", engine="reference")
    expected, everything = run.logits(np.arange(12)), {"edge_attr", "edge_weight", "edge_type"}
    assert ("Edge features unused" in caplog.text) == (model in USES)
    for name in (*everything, "edge_index"):
        graphs = awkward_graphs(0)
        for graph in graphs:
            graph[name] = graph[name].roll(1, 0)
        changed = run.engine.infer(
            GraphDataset.of(dataset_of(graphs), run.blueprint.features), np.arange(12), run.config.eval
        ).logits
        is_used = model != "mlp" if name == "edge_index" else name in USES.get(model, everything)
        assert np.allclose(changed, expected, atol=1e-6) != is_used, name


def test_gat_with_shared_self_loops_is_pygs_gat():
    run = run_of(awkward_graphs(0), model__layer="gat", model__layers=1)
    network, batch = run.engine.network, run.graphs.batch(np.arange(12))
    plain = GATConv(64, 16, 4, edge_dim=batch.edge_attr.shape[1])
    plain.load_state_dict(network.blocks[0].conv.state_dict())
    nodes = plain(network.project(batch.x), batch.edge_index, batch.edge_attr).relu()
    torch.testing.assert_close(network.embed(batch), network.pool(nodes, batch.batch))


def test_random_walks_match_pygs_and_are_cached():
    graphs = rings_and_stars(9)
    graphs[0].x, graphs[0].edge_index = (
        torch.zeros(150, 2),
        torch.tensor([[i, (i + d) % 150] for i in range(150) for d in (-2, -1, 1, 2)]).T,
    )
    store = dataset_of(graphs).store
    walks = with_random_walks(store.content.graphs, 5, store.folder).derived[WALKS]
    assert walks == pytest.approx(
        torch.cat([AddRandomWalkPE(5)(graph).random_walk_pe for graph in graphs]).numpy(), abs=1e-6
    )
    assert Path(walks.base.filename).parent == store.folder


@pytest.mark.parametrize(
    ("groups", "reason"),
    [
        (["model=rgcn"], "categorical edge labels"),
        (["model=gat", "model.hidden=30"], "multiple of model.heads"),
        (["model.layer=no.Such"], "Cannot import"),
    ],
)
def test_what_cannot_work_is_refused_before_training(groups, reason):
    with pytest.raises(InputError, match=reason):
        run_of(rings_and_stars(4), *groups)


@pytest.mark.parametrize("model", ["gated", "deepsets"])
def test_the_manuals_own_models_train_and_need_trust_to_load(command, model, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/models.md").read_text()
    write_files(".", dict(re.findall(r"```\w+\n# (my/\S+)\n(.*?)```", manual, re.DOTALL)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = write_jsonl("g.jsonl", rings_and_stars())
    command("train", "--config-dir", "my", f"model={model}", f"dataset.path={data}", "epochs=2", "out=run")

    module = {"gated": "my_layers", "deepsets": "my_networks"}[model]
    del sys.modules[module]
    for arguments in (["predict", "run", data, "--out", "p.csv"], ["evaluate", "run"], ["reproduce", "run"]):
        assert "--trust-code" in command(*arguments, status=2).err
    assert module not in sys.modules
    command("predict", "run", data, "--out", "p.csv", "--trust-code")
    assert len(read_rows("p.csv")) == 60


def test_a_users_layer_is_tried_before_training(command):
    shared = [
        "train",
        f"dataset.path={write_jsonl('g.jsonl', rings_and_stars(20))}",
        "epochs=1",
        "model.layer=torch_geometric.nn.TransformerConv",
    ]
    assert "must return model.hidden=64 columns" in command(*shared, "model.args.heads=4", status=2).err
    assert not Path("outputs").exists()
    command(*shared)
