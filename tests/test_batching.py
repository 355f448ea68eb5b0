"""Our batches against PyG's own collation of graphs that never passed through the store."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import run_of, seeds
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from graphtrain.data.batching import PackedLoader, epoch_order, in_batches, in_budgets
from graphtrain.errors import InputError

FIELDS = ["x", "edge_index", "edge_attr", "y"]


def flag_graphs(seed, count=9, multilabel=False):
    """Sorted, distinct edges and 0/1 features, which cleaning and scaling leave as they are."""
    random = np.random.default_rng(seed)
    graphs = []
    for i in range(count):
        nodes = int(random.integers(1, 7))
        edges = np.argwhere(random.random((nodes, nodes)) < (1 if i == 0 else random.choice([0, 0.3, 0.8])))
        graphs.append(
            Data(
                x=torch.tensor(random.integers(2, size=(nodes, 4)), dtype=torch.float),
                edge_index=torch.tensor(edges.T.copy()),
                edge_attr=torch.tensor(random.integers(2, size=(len(edges), 2)), dtype=torch.float),
                y=torch.tensor([[i % 2, i // 2 % 2]] if multilabel else [i % 2]),
            )
        )
    return graphs


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert set(found.keys()) == set(expected.keys())
    for name, value in expected.to_dict().items():
        torch.testing.assert_close(found[name], value, rtol=0, atol=0)


@given(
    seed=seeds,
    indices=st.lists(st.integers(0, 8), min_size=1, max_size=12),
    follow=st.lists(st.sampled_from(FIELDS), unique=True),
    exclude=st.lists(st.sampled_from(FIELDS[1:]), unique=True),
    multilabel=st.booleans(),
)
def test_a_batch_equals_pygs_field_by_field(seed, indices, follow, exclude, multilabel):
    graphs = flag_graphs(seed, multilabel=multilabel)
    dataset = run_of(graphs, model__layer="gine", engine="reference").graphs
    (found,) = PackedLoader(dataset, [np.array(indices)], follow_batch=follow, exclude_keys=exclude)
    expected = Batch.from_data_list([graphs[i] for i in indices], follow, exclude)
    assert_same(found, expected)
    assert (found.num_graphs, found.num_nodes, len(found)) == (expected.num_graphs, expected.num_nodes, len(expected))
    for ours, theirs in zip(found.to_data_list(), expected.to_data_list(), strict=True):
        assert_same(ours, theirs)


def test_the_loader_is_pygs_and_workers_change_nothing():
    graphs = flag_graphs(0, 30)
    dataset, batches = run_of(graphs, model__layer="gine").graphs, in_batches(np.arange(30), 4)
    loader = PackedLoader(dataset, batches, num_workers=2)
    assert isinstance(loader, DataLoader)
    for found, expected in zip(loader, DataLoader(graphs, 4), strict=True):
        assert_same(found, expected)
        assert_same(found[1], expected[1])


def test_a_misspelt_field_is_refused():
    with pytest.raises(InputError, match="Did you mean 'edge_index'"):
        run_of(flag_graphs(0)).graphs.batch(np.arange(2), follow_batch=["edge_indx"])


@given(seed=seeds, nodes=st.integers(1, 30), edges=st.none() | st.integers(1, 60))
def test_budgets_bound_batches_and_each_graph_comes_once(seed, nodes, edges):
    data = run_of(flag_graphs(1, 40), engine="reference").graphs
    order = epoch_order(np.arange(40), seed, 0)
    batches = in_budgets(order, data, nodes, edges)

    def fits(batch):
        return data.node_counts[batch].sum() <= nodes and data.edge_counts[batch].sum() <= (edges or np.inf)

    assert np.array_equal(np.concatenate(batches), order)
    assert all(fits(batch) or len(batch) == 1 for batch in batches)
    assert not any(fits(np.append(batch, following[0])) for batch, following in pairwise(batches))
