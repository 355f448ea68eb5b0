"""Small generated graphs, and ways to write and open them."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st
from torch_geometric.data import Data

from graphtrain.commands.loading import open_data
from graphtrain.commands.run import prepare
from graphtrain.config import Composer, with_settings
from graphtrain.data.splits import Split
from graphtrain.readers.sources import store_objects

seeds = st.integers(0, 2**31 - 1)


def awkward_graphs(seed, count=12, most_nodes=9, classes=3, tasks=0, weighted=True):
    """Directed graphs with self-loops, parallel edges, isolated nodes, one node or no edge."""
    random = np.random.default_rng(seed)
    graphs = []
    for i in range(count):
        nodes = 1 if i == 1 else int(random.integers(1, most_nodes + 1))
        edges = 0 if i in (1, count - 1) else int(random.integers(1, 3 * nodes + 1))
        y = torch.tensor([i % classes])
        if tasks:
            y = torch.tensor(random.choice([0, 1, np.nan], size=(1, tasks)) if i > 1 else np.full((1, tasks), float(i)))
        graph = Data(
            x=torch.tensor(random.normal(size=(nodes, 3)), dtype=torch.float),
            edge_index=torch.tensor(random.integers(nodes, size=(2, edges))),
            edge_attr=torch.tensor(random.normal(size=(edges, 2)), dtype=torch.float),
            edge_type=torch.tensor(random.integers(3, size=edges)),
            y=y,
            age=float(random.normal()),
            site="abc"[i % 3],
        )
        if weighted:
            graph.edge_weight = torch.tensor(random.uniform(0.2, 2, size=edges), dtype=torch.float)
        graphs.append(graph)
    return graphs


def rings_and_stars(count=60, seed=0):
    """An easy task: class 0 is a ring, class 1 a star, and the features lean towards the class."""
    random = np.random.default_rng(seed)
    graphs = []
    for i in range(count):
        nodes, label = int(random.integers(4, 10)), i % 2
        pairs = [(0, k) for k in range(1, nodes)] if label else [(k, (k + 1) % nodes) for k in range(nodes)]
        both = sorted({*pairs, *((b, a) for a, b in pairs)})
        x = torch.tensor((random.normal(size=(nodes, 2)) + 0.7 * label).round(3), dtype=torch.float)
        graphs.append(Data(x=x, edge_index=torch.tensor(both).T, y=torch.tensor([label])))
    return graphs


_DEFAULTS = {}


def config_of(*groups, **changes):
    """Two underscores in a keyword stand for a dot."""
    if groups not in _DEFAULTS:
        _DEFAULTS[groups] = Composer().compose(groups).model_dump()
    return with_settings(_DEFAULTS[groups], {key.replace("__", "."): value for key, value in changes.items()})


def dataset_of(source, **changes):
    return opened(source, **changes)[1]


def opened(source, *groups, **changes):
    config = config_of(*groups, **changes)
    if isinstance(source, str | Path):
        dataset = config.dataset.but(name=None, path=str(Path(source).absolute()))
    else:
        dataset = config.dataset.but(
            path=str(store_objects(source, config.dataset.read_options()).folder), format="packed"
        )
    config = config.but(dataset=dataset)
    return config, open_data(config)


def run_of(source, *groups, **changes):
    """A run whose three splits are all the graphs."""
    config, data = opened(source, *groups, **{"device": "cpu"} | changes)
    return prepare(config, data, Split(*[np.arange(len(data))] * 3))


def write_jsonl(path, graphs, labels=True, **columns):
    with Path(path).open("w") as file:
        for i, graph in enumerate(graphs):
            fields = {
                "edge_index": graph.edge_index.tolist(),
                "node_feat": graph.x.tolist(),
                "num_nodes": graph.num_nodes,
            }
            fields |= {"y": graph.y.tolist()} if labels else {}
            print(json.dumps(fields | {name: values[i] for name, values in columns.items()}), file=file)
    return Path(path)


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text())


def probabilities(path):
    """By graph id."""
    return {row["id"]: np.array([float(v) for k, v in row.items() if k.startswith("p_")]) for row in read_rows(path)}


def contents(data):
    """A data set as plain values, whatever the order of its columns and vocabularies."""

    def rows(columns):
        cells = [[None if np.isnan(v) else float(v) for v in columns.number(name)] for name in columns.number_names]
        cells += [[[*values, None][code] for code in columns.code(name)] for name, values in columns.categories.items()]
        return [tuple(column[i] for column in cells) for i in range(len(columns))]

    found = []
    for i, row in enumerate(data.rows):
        graph = data.graphs.take(np.array([row]))
        edges = sorted(
            ((*pair, *cells) for pair, cells in zip(graph.edges.tolist(), rows(graph.edge), strict=True)), key=repr
        )
        found.append({"id": data.ids[i], "target": data.targets[i].tolist(), "nodes": rows(graph.node), "edges": edges})
    return found
