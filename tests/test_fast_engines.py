"""The fast engines against the reference: PyG's layers, autograd and torch's optimisers."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import awkward_graphs, probabilities, read_json, read_rows, rings_and_stars, run_of, seeds, write_jsonl

from graphtrain.data import batching
from graphtrain.data.batching import in_batches
from graphtrain.engines import padded
from graphtrain.engines.base import Step, Training
from graphtrain.engines.cpu.engine import CpuEngine
from graphtrain.engines.devices import computing
from graphtrain.engines.gpu import GpuEngine
from graphtrain.engines.program import trace
from graphtrain.engines.reference import ReferenceEngine
from graphtrain.training.optimizers import build_optimizer

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ENGINES = {
    "reference": lambda network, task: ReferenceEngine(network, task, CPU),
    "cpu": lambda network, task: CpuEngine(network, task, trace(network)),
    "padded": lambda network, task: GpuEngine(network, task, CPU, trace(network), capture=False),
    "cuda": lambda network, task: GpuEngine(network, task, torch.device("cuda"), trace(network), capture=False),
    "captured": lambda network, task: GpuEngine(network, task, torch.device("cuda"), trace(network), capture=True),
}
FAST = ["cpu", "padded", pytest.param("cuda", marks=needs_gpu), pytest.param("captured", marks=needs_gpu)]
LAYERS = ["gcn", "gin", "gine", "sage", "graphconv", "mlp"]
options = st.fixed_dictionaries(
    {
        "model__hidden": st.sampled_from([5, 16, 33, 64, 70]),
        "model__layers": st.integers(1, 3),
        "model__norm": st.sampled_from(["none", "batch", "layer"]),
        "model__residual": st.booleans(),
        "model__jumping_knowledge": st.booleans(),
        "model__virtual_node": st.booleans(),
        "model__feed_forward": st.booleans(),
        "model__head_layers": st.integers(1, 2),
        "model__random_walk_steps": st.sampled_from([0, 3]),
        "pool__name": st.sampled_from(["mean", "add", "max", "mean_add_max"]),
        "class_weights": st.sampled_from(["none", "balanced"]),
        "dataset__graph_features": st.sampled_from([[], ["age", "site"]]),
    }
)


def train_with(name, run, batches, epochs=1, seed=0):
    """Take a step for each batch on a copy of the run's network; return the engine and the losses."""
    network, task, spec = (copy.deepcopy(run.engine.network), run.blueprint.task, run.config.training())
    engine = ENGINES[name](network, task) if isinstance(name, str) else name(network, task)
    engine.start_training(
        Training(run.graphs, task.target_weights(run.data.targets), build_optimizer(network, spec), spec)
    )
    steps, losses = [Step([batch], spec.lr) for batch in batches], []
    for epoch in range(epochs):
        engine.start_epoch(steps, seed + epoch)
        losses += [float(engine.train(steps[:1])), float(engine.train(steps[1:])) if steps[1:] else 0.0]
    return engine, losses


def vector(network):
    return torch.cat([tensor.detach().cpu().double().ravel() for tensor in network.parameters()])


def assert_near(found, expected, tolerance):
    """Relative to the largest value."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("engine", FAST)
@settings(max_examples=15)
@given(seed=seeds, changes=options, tasks=st.sampled_from([0, 3]), weighted=st.booleans(), size=st.integers(4, 20))
def test_loss_gradients_and_statistics_match(engine, layer, seed, changes, tasks, weighted, size):
    graphs = awkward_graphs(seed, 20, tasks=tasks, weighted=weighted)
    # One step of plain SGD at a rate of 1 subtracts the gradient.
    run = run_of(graphs, model__layer=layer, engine="reference", optimizer="sgd", lr=1.0, seed=seed, **changes)
    (fast, loss), (reference, expected_loss) = (
        train_with(name, run, [np.arange(size)]) for name in (engine, "reference")
    )
    start = vector(run.engine.network)
    assert fast.name == "fast"
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert_near(vector(fast.network) - start, vector(reference.network) - start, 1e-3)
    for ours, theirs in zip(fast.network.buffers(), reference.network.buffers(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", FAST)
@settings(max_examples=25)
@given(
    seed=seeds,
    layer=st.sampled_from(LAYERS),
    optimizer=st.sampled_from(["adam", "adamw", "sgd"]),
    weight_decay=st.sampled_from([0.0, 0.1]),
    grad_clip=st.sampled_from([None, 0.1]),
    size=st.integers(3, 11),
)
def test_several_optimiser_steps_match(engine, seed, layer, optimizer, weight_decay, grad_clip, size):
    changes = {"optimizer": optimizer, "weight_decay": weight_decay, "grad_clip": grad_clip}
    run = run_of(awkward_graphs(seed), model__layer=layer, model__hidden=12, engine="reference", seed=seed, **changes)
    batches = in_batches(np.arange(12), size)
    (fast, losses), (reference, expected) = (train_with(name, run, batches, epochs=3) for name in (engine, "reference"))
    start = vector(run.engine.network)
    assert losses == pytest.approx(expected, rel=1e-3)
    assert_near(vector(fast.network) - start, vector(reference.network) - start, 1e-2)
    ours, theirs = (e.training.optimizer.state_dict()["state"] for e in (fast, reference))
    assert {i: set(state) for i, state in ours.items()} == {i: set(state) for i, state in theirs.items()}


@pytest.mark.parametrize("engine", FAST)
def test_a_batch_of_one_node_uses_running_statistics(engine):
    run = run_of(awkward_graphs(0), "model=gin", engine="reference", optimizer="sgd")
    (fast, losses), (reference, expected) = (
        train_with(name, run, [np.arange(6), np.array([1])]) for name in (engine, "reference")
    )
    assert run.graphs.node_counts[1] == 1
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        {k: v.cpu() for k, v in fast.network.state_dict().items()}, dict(reference.network.state_dict())
    )


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=8)
@given(seed=seeds, changes=options)
def test_scoring_matches_on_graphs_of_any_size(layer, seed, changes):
    run = run_of(
        awkward_graphs(seed, 30, most_nodes=400),
        model__layer=layer,
        model__dropout=0.3,
        engine="reference",
        lr=1e-3,
        **changes,
    )
    reference, _ = train_with("reference", run, [np.arange(30)])
    indices = np.random.default_rng(seed).permutation(30)
    found = ENGINES["cpu"](reference.network, reference.task).infer(
        run.graphs, indices, run.config.eval, embeddings=True
    )
    expected = reference.infer(run.graphs, indices, run.config.eval, embeddings=True)
    assert_near(found.logits, expected.logits, 1e-4)
    assert_near(found.embeddings, expected.embeddings, 1e-4)


@pytest.mark.parametrize("model", ["gcn", "gine"])
def test_gradients_match_on_graphs_larger_than_a_group(model):
    run = run_of(awkward_graphs(1, 24, most_nodes=700), f"model={model}", engine="reference", optimizer="sgd", lr=1.0)
    fast, reference = (train_with(name, run, [np.arange(24)])[0] for name in ("cpu", "reference"))
    start = vector(run.engine.network)
    assert_near(vector(fast.network) - start, vector(reference.network) - start, 1e-3)


@pytest.mark.parametrize("model", ["gcn", "gine"])
def test_bits_depend_on_the_seed_and_not_on_threads(model):
    run = run_of(awkward_graphs(2, 100, most_nodes=60), f"model={model}", model__dropout=0.2, grad_clip=1.0)

    def weights(threads, seed):
        with computing(threads):
            engine, _ = train_with("cpu", run, in_batches(np.arange(100), 32), epochs=3, seed=seed)
        assert engine.threads == threads
        return vector(engine.network)

    assert all(torch.equal(weights(1, 0), weights(threads, 0)) for threads in (2, 3, 8))
    assert not torch.equal(weights(1, 0), weights(1, 7))


def test_dropout_gradient_is_the_slope_of_its_own_loss():
    run = run_of(awkward_graphs(3), model__dropout=0.4, model__head_layers=2, optimizer="sgd", lr=1.0)
    network, start = run.engine.network, vector(run.engine.network)
    gradient = start - vector(train_with("cpu", run, [np.arange(12)])[0].network)

    def loss_at(step):
        torch.nn.utils.vector_to_parameters((start + step * gradient / gradient.norm()).float(), network.parameters())
        return train_with("cpu", run, [np.arange(12)])[1][0] / 12

    assert (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 == pytest.approx(float(gradient.norm()), rel=0.02)


def test_dropout_drops_at_its_rate_and_keeps_the_mean():
    run = run_of(
        awkward_graphs(3),
        model__layer="mlp",
        model__layers=1,
        model__hidden=4000,
        model__dropout=0.3,
        optimizer="sgd",
        lr=1.0,
    )
    block, head = run.engine.network.blocks[0].conv, run.engine.network.head[0]
    with torch.no_grad():
        block.weight.zero_(), block.bias.fill_(1), head.weight.zero_(), head.bias.zero_()
    # With one node and equal logits, the step for its class is 2/3 of each hidden value.
    hidden = train_with("cpu", run, [np.array([1])])[0].network.head[0].weight[1].detach() * 1.5
    assert float((hidden == 0).float().mean()) == pytest.approx(0.3, abs=0.03)
    assert float(hidden.max()) == pytest.approx(1 / 0.7)


@pytest.mark.parametrize("engine", ["cpu", "padded", "reference"])
def test_data_too_large_for_memory_gives_the_same_weights(engine, monkeypatch):
    def weights():
        run = run_of(awkward_graphs(4), "model=gine", dataset__graph_features=["age"])
        return run.graphs.encoded.edges.flags.writeable, vector(
            train_with(engine, run, in_batches(np.arange(12), 5))[0].network
        )

    resident = weights()
    monkeypatch.setattr(batching, "RESIDENT_BYTES", 0)
    monkeypatch.setattr("graphtrain.engines.gpu._RESIDENT_SHARE", 0)
    streamed = weights()
    assert (resident[0], streamed[0]) == (True, False)
    assert torch.equal(resident[1], streamed[1])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_padded_step_never_reads_from_the_device(layer):
    """Tensors on the meta device have no values, so .item(), masks and nonzero() fail on them."""
    run = run_of(
        awkward_graphs(0),
        "pool=mean_add_max",
        model__layer=layer,
        model__norm="batch",
        model__virtual_node=True,
        engine="reference",
    )
    meta = torch.device("meta")
    network = run.engine.network.to(meta)
    batch = padded.DeviceGraphs(run.graphs.encoded, meta).batch(
        torch.zeros(8, dtype=torch.long, device=meta), padded.Shape(8, 128, 256)
    )
    padded.forward(trace(network), batch).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in network.parameters())


def test_replaying_a_recorded_step_feeds_it_each_batch():
    class Recorded(GpuEngine):
        """Replays by calling the step again on the same fixed tensors, as a CUDA graph would."""

        def _warm_up(self, step):
            step()

        def _record(self, step):
            return step

    run = run_of(awkward_graphs(5, 40), "model=sage", engine="reference")
    batches = in_batches(np.arange(40), 6)
    recorded, losses = train_with(lambda n, t: Recorded(n, t, CPU, trace(n), capture=True), run, batches, epochs=3)
    direct, expected = train_with("padded", run, batches, epochs=3)
    assert recorded.captured
    assert losses == expected
    assert torch.equal(vector(recorded.network), vector(direct.network))


@given(st.integers(0, 10**7))
def test_a_bucket_leaves_room_and_wastes_little(size):
    assert size < padded.bucket(size) <= max(size + 64, size * 1.25)


def test_whole_runs_agree_across_engines(command):
    data = write_jsonl("g.jsonl", rings_and_stars())
    shared = [
        f"dataset.path={data}",
        "device=cpu",
        "epochs=6",
        "schedule=cosine",
        "warmup_epochs=1",
        "batch_size=5",
        "grad_accumulation=3",
    ]
    for engine in ("auto", "reference"):
        command("train", *shared, f"engine={engine}", f"out={engine}")
    assert [read_json(f"{name}/metrics.json")["engine"] for name in ("auto", "reference")] == ["fast", "reference"]
    for ours, theirs in zip(read_rows("auto/history.csv"), read_rows("reference/history.csv"), strict=True):
        assert float(ours["train_loss"]) == pytest.approx(float(theirs["train_loss"]), rel=1e-4)
    for graph, expected in probabilities("reference/predictions.csv").items():
        assert probabilities("auto/predictions.csv")[graph] == pytest.approx(expected, abs=1e-4)
    again = command("evaluate", "auto", "engine=reference", "--json").json
    assert again["test"] == pytest.approx(read_json("auto/metrics.json")["test"], abs=1e-5)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("model=gat", "no gat layer"),
        ("pool=set2set", "no set2set pool"),
        ("model.norm=graph", "no graph norm"),
        ("precision=bf16-mixed", "mixed precision"),
    ],
)
def test_what_is_not_covered_falls_back_or_is_refused(command, setting, reason):
    shared = ["train", f"dataset.path={write_jsonl('g.jsonl', rings_and_stars(20))}", "epochs=1", setting]
    assert reason in command(*shared, "engine=fast", status=2).err
    assert reason in command(*shared, "out=run").err
    assert read_json("run/metrics.json")["engine"] == "reference"
