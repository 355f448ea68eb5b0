"""Graph files, JSON Lines, matrices, molecules and Python objects."""

import json
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl
import pytest
import torch
from rdkit import Chem
from samples import contents, dataset_of, rings_and_stars, write_files, write_jsonl
from torch_geometric.utils import from_smiles

from graphtrain.errors import InputError

WRITERS = {
    "graphml": nx.write_graphml,
    "gml": nx.write_gml,
    "gexf": nx.write_gexf,
    "json": lambda graph, path: Path(path).write_text(json.dumps(nx.node_link_data(graph, edges="links"))),
}


def path_graph(nodes, kind=nx.Graph, **attributes):
    graph = kind(**attributes)
    graph.add_nodes_from((f"n{i}", {"mass": i + 0.5, "atom": str(i % 2)}) for i in range(nodes))
    graph.add_edges_from((f"n{i}", f"n{i + 1}", {"weight": 2.0}) for i in range(nodes - 1))
    return graph


def write_graphs(folder, graphs):
    for name, graph in graphs.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        WRITERS[name.rpartition(".")[2]](graph, Path(folder, name))
    return folder


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_graph_files_in_a_folder_for_each_class(ending, kind):
    data = dataset_of(
        write_graphs("set", {f"no/a.{ending}": path_graph(2, kind), f"yes/a.{ending}": path_graph(1, kind)})
    )
    edges = [(0, 1, 2.0), (1, 0, 2.0)][: 1 if kind is nx.DiGraph else 2]
    assert contents(data) == [
        {"id": f"no/a.{ending}", "target": 0, "nodes": [(0.5, "0"), (1.5, "1")], "edges": edges},
        {"id": f"yes/a.{ending}", "target": 1, "nodes": [(0.5, "0")], "edges": []},
    ]


@pytest.mark.parametrize(
    "labels",
    [
        {"labels.txt": "b\na\nc\n"},
        {"labels.csv": "label\nb\na\nc\n"},
        {"info.csv": "file,class\n10,c\n1.gml,b\n2,a\n"},
        {},
    ],
)
def test_labels_from_a_file_in_numeric_order_by_name_or_from_an_attribute(labels):
    graphs = {
        f"{n}.gml": path_graph(n, **({} if labels else {"label": label}))
        for n, label in ((1, "b"), (2, "a"), (10, "c"))
    }
    data = dataset_of(write_files(write_graphs("set", graphs), labels))
    assert [(len(g["nodes"]), g["target"]) for g in contents(data)] == [(1, 1), (2, 0), (10, 2)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.txt": "0\n1\n1\n"}, "3 labels for 2 graphs"),
        ({"labels.csv": "file,label\n1,a\n9,b\n"}, "row 3 labels '9'"),
        ({"labels.txt": "0\n1\n", "2.graphml": "<graphml><graph>"}, r"2\.graphml.*truncated"),
        ({"labels.txt": "0\n1\n", "2.graphml": '<!DOCTYPE g [<!ENTITY a "a">]><graphml/>'}, "entities"),
        ({"labels.txt": "0\n1\n1\n", "3.gml": "graph [" + "a [" * 5000}, "nested too deeply"),
    ],
)
def test_bad_graph_files(files, message):
    with pytest.raises(InputError, match=message):
        dataset_of(write_files(write_graphs("set", {"1.graphml": path_graph(2), "2.graphml": path_graph(3)}), files))


def test_jsonl_parquet_and_data_objects_agree(monkeypatch):
    monkeypatch.setattr("graphtrain.data.graphs.BLOCK_SIZE", 300)
    graphs = rings_and_stars(7)
    pl.read_ndjson(write_jsonl("g.jsonl", graphs)).write_parquet("g.parquet")
    expected = [
        {
            "id": str(i),
            "target": i % 2,
            "nodes": list(map(tuple, g.x.tolist())),
            "edges": list(map(tuple, g.edge_index.T.tolist())),
        }
        for i, g in enumerate(graphs)
    ]
    assert (
        contents(dataset_of("g.jsonl")) == contents(dataset_of("g.parquet")) == contents(dataset_of(graphs)) == expected
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"edge_index": [[0], [2]], "node_feat": [[1, 1], [1, 1]], "y": 0}', "leaves the graph"),
        ('{"edge_index": [[0], [-1]], "node_feat": [[1, 1]], "y": 0}', "leaves the graph"),
        ('{"edge_index": [[0], [4294967296]], "node_feat": [[1, 1]], "y": 0}', "leaves the graph"),
        ('{"edge_index": [[0], [0.5]], "node_feat": [[1, 1]], "y": 0}', "whole numbers"),
        ('{"edge_index": [], "node_feat": [[1, 1, 1]], "y": 0}', "width 3 where others have node_feat of width 2"),
        ('{"edge_index": [], "node_feat": [[1, 1], [1]], "y": 0}', "unequal widths"),
        ('{"edge_index": [], "node_feat": [[1, NaN]], "y": 0}', "NaN"),
        ('{"edge_index": [], "node_feat": [[1, 1]], "num_nodes": 2, "y": 0}', "1 rows for 2 nodes"),
        ('{"edge_index": [], "node_feat": [[1, 1]]}', "no label"),
        ('{"edge_index": [[0], [', "truncated"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_an_error_or_is_skipped(line, message):
    path = write_jsonl("g.jsonl", rings_and_stars(2))
    path.write_text(path.read_text() + line)
    with pytest.raises(InputError, match=rf"graph 2 \(.*g.jsonl, row 3\).*{message}"):
        dataset_of(path)
    assert dataset_of(path, dataset__on_invalid="skip").counts()["skipped"] == 1


def test_a_one_way_edge_index_is_kept_with_a_warning(command):
    write_files(".", {"g.jsonl": "".join(f'{{"edge_index": [[0], [1]], "y": {i % 2}}}\n' for i in range(4))})
    report = command("inspect", "dataset.path=g.jsonl", "--json").json
    assert report["data"]["edges"] == 4
    assert any("One-way edges: 4" in warning for warning in report["warnings"])


CORRELATION = np.array([[1, 0.9, -0.5, 0.1], [0.9, 1, 0.2, 0.3], [-0.5, 0.2, 1, 0.05], [0.1, 0.3, 0.05, 1]])


@pytest.mark.parametrize(
    ("keys", "pairs"),
    [({"dataset__threshold": 0.4}, [(0, 1), (0, 2)]), ({"dataset__top_k": 1}, [(0, 1), (0, 2), (1, 3)])],
)
def test_correlations_are_thresholded_or_cut(keys, pairs):
    np.savez("stack.npz", matrices=[CORRELATION] * 2, labels=["ill", "well"])
    data = dataset_of("stack.npz", **keys)
    graph = contents(data)[0]
    assert graph["edges"] == [
        (a, b, pytest.approx(CORRELATION[a, b])) for a, b in sorted(pairs + [p[::-1] for p in pairs])
    ]
    assert (np.array(graph["nodes"]), data.task.classes) == (pytest.approx(CORRELATION), ["ill", "well"])


def test_adjacency_matrices_with_a_label_file_that_changes():
    np.save("stack.npy", [[[0, 1], [1, 0]], [[1, 0], [0, 0]]])
    Path("labels.txt").write_text("0\n1\n")
    assert [(g["edges"], g["target"]) for g in contents(dataset_of("stack.npy"))] == [
        ([(0, 1, 1), (1, 0, 1)], 0),
        ([(0, 0, 1)], 1),
    ]
    Path("labels.txt").write_text("1\n0\n")
    assert dataset_of("stack.npy").targets.tolist() == [1, 0]


def test_a_pickled_array_is_never_loaded():
    np.save("stack.npy", np.array([{}], dtype=object), allow_pickle=True)
    with pytest.raises(InputError, match="not a plain NumPy array"):
        dataset_of("stack.npy")


SMILES = ["CC(=O)[O-]", "c1ccccc1N", "[Na+]", "C/C=C/C"]


def test_molecules_match_pygs_and_sdf_matches_smiles():
    pl.DataFrame({"Name": list("abcd"), "SMILES": SMILES, "active": [0, 1, 0, 1]}).write_csv("m.csv")
    with Chem.SDWriter("m.sdf") as writer:
        for i, smiles in enumerate(SMILES):
            molecule = Chem.MolFromSmiles(smiles)
            molecule.SetProp("active", str(i % 2))
            writer.write(molecule)
    found = contents(dataset_of("m.csv"))
    assert found == contents(dataset_of("m.sdf"))
    assert found[0]["nodes"][3] == ("8", "CHI_UNSPECIFIED", "1", "-1", "0", "0", "SP2", "0", "0")
    for graph, expected in zip(found, map(from_smiles, SMILES), strict=True):
        assert [int(node[0]) for node in graph["nodes"]] == expected.x[:, 0].tolist()
        assert [list(edge[:2]) for edge in graph["edges"]] == expected.edge_index.T.tolist()


def test_all_invalid_smiles_are_counted():
    Path("m.csv").write_text("smiles,a,b\nCC,0,1\nC1C,1,\nCO,1,NA\nCC O,0,0\n,1,1\n")
    with pytest.raises(InputError, match=r"(?s)3 invalid graphs.*row 3.*C1C.*on_invalid=skip"):
        dataset_of("m.csv", dataset__label=["a", "b"])
    assert dataset_of("m.csv", dataset__label="all", dataset__on_invalid="skip").targets.tolist() == [[0, 1], [1, -1]]


@pytest.mark.parametrize(
    ("preset", "content", "labels"),
    [
        ("bace", "mol,CID,Class,Model,pIC50\nCC,B1,0,Train,5.5\nCO,B2,1,Test,9.1\n", ["Class"]),
        ("clintox", "smiles,FDA_APPROVED,CT_TOX\nCC,1,0\nCO,0,1\n", ["FDA_APPROVED", "CT_TOX"]),
        ("sider", 'smiles,Eye disorders,"Injury, poisoning"\nCC,1,0\nCO,0,1\n', ["Eye disorders", "Injury, poisoning"]),
    ],
)
def test_presets_read_files_with_their_sets_columns(command, monkeypatch, preset, content, labels):
    monkeypatch.setenv("GRAPHTRAIN_DATA", str(write_files("root", {f"{preset}.csv": content})))
    assert command("inspect", f"dataset={preset}", "--json").json["source"]["labels"] == labels


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    Path("m.csv").write_text("smiles,y\nCC,0\n")
    monkeypatch.setitem(sys.modules, "rdkit.Chem", None)
    with pytest.raises(InputError, match=r'pip install "\.\[chem\]"'):
        dataset_of("m.csv")


def test_networkx_graphs_and_integer_features():
    data = dataset_of([path_graph(2, label="a"), path_graph(3, label="b")])
    assert (data.graphs.node.number_names, data.graphs.node.categories) == (["mass"], {"atom": ["0", "1"]})
    graphs = rings_and_stars(2)
    for graph in graphs:
        graph.x = torch.full((graph.num_nodes, 1), 6)
    assert dataset_of(graphs).graphs.node.categories == {"x[0]": ["6"]}


def test_a_pyg_dataset_class_named_in_yaml(command):
    write_files(
        "my",
        {
            "dataset/fake.yaml": "pyg_class: torch_geometric.datasets.FakeDataset\n"
            "args: {num_graphs: 40, avg_num_nodes: 8, num_classes: 2}\n"
        },
    )
    assert command("inspect", "--config-dir", "my", "dataset=fake", "--json").json["data"]["graphs"] == 40


def test_a_label_table_is_joined_by_any_column_that_names_the_graphs():
    write_graphs("set", {f"g{n}.gml": path_graph(n) for n in (1, 2, 10)})
    write_files("set", {"labels.csv": "subject,label\ng1,a\ng10,c\ng2,b\n"})
    np.save("stack.npy", np.zeros((3, 2, 2)))
    Path("labels.csv").write_text("graph_id,label\n3,c\n1,a\n2,b\n")
    assert dataset_of("set").targets.tolist() == dataset_of("stack.npy").targets.tolist() == [0, 1, 2]


@pytest.mark.parametrize("ending", ["graphml", "gexf", "json"])
@pytest.mark.parametrize(("change", "message"), [("n9", "unknown node 'n1'"), ("n0", "duplicate|unknown node")])
def test_a_graph_file_with_an_unknown_or_repeated_node(ending, change, message):
    path = Path(write_graphs("set", {f"a/1.{ending}": path_graph(2), f"b/1.{ending}": path_graph(2)}), f"a/1.{ending}")
    path.write_text(path.read_text().replace('"n1"', f'"{change}"', 1))
    with pytest.raises(InputError, match=message):
        dataset_of("set")


def test_train_and_test_folders_are_the_split_and_not_the_classes(command):
    names = [f"{part}/{label}/{i}.gml" for part in ("train", "test") for label in ("cat", "dog") for i in range(3)]
    command("train", f"dataset.path={write_graphs('set', dict.fromkeys(names, path_graph(2)))}", "epochs=1", "out=run")
    assert json.loads(Path("run/metrics.json").read_text())["data"]["classes"] == ["cat", "dog"]
    assert json.loads(Path("run/split.json").read_text())["test"] == names[6:]


def test_a_file_for_each_matrix_and_the_correlation_key():
    Path("set").mkdir()
    for i in range(2):
        np.savez(f"set/s{i}.npz", matrix=np.abs(CORRELATION) - np.eye(4), label=i)
    assert (dataset_of("set").ids.to_list(), dataset_of("set").graphs.node.names) == (["s0.npz", "s1.npz"], [])
    assert len(dataset_of("set", dataset__correlation=True).graphs.node.names) == 4


def test_na_among_true_and_false_is_a_missing_label():
    Path("m.csv").write_text("smiles,y\nCC,TRUE\nCO,FALSE\nCN,NA\n")
    with pytest.raises(InputError, match="no label"):
        dataset_of("m.csv")
