"""The TU reader, the cleaning policy, the store and downloads."""

import functools
import http.server
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from samples import awkward_graphs, contents, dataset_of, run_of, seeds, write_files

from graphtrain.errors import InputError
from graphtrain.readers import archives, download

# A triangle with a self-loop, a pair with an isolated node, and an edgeless graph in last place.
TOY = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n1, 1\n4, 5\n5, 4\n",
    "graph_indicator": "1\n1\n1\n2\n2\n2\n3\n3\n",
    "graph_labels": "-1\n5\n5\n",
    "node_labels": "3, 0\n4, 0\n3, 1\n3, 1\n4, 0\n4, 0\n3, 0\n9, 1\n",
    "node_attributes": "".join(f"{i}.5\n" for i in range(8)),
    "edge_labels": "0\n0\n1\n1\n2\n0\n0\n",
}


def toy(folder="toy", save=lambda text: text, **changes):
    return write_files(
        folder, {f"toy_{part}.txt": save(text) for part, text in (TOY | changes).items() if text is not None}
    )


def test_nothing_is_lost():
    data = dataset_of(toy())
    assert data.counts() == {"graphs": 3, "nodes": 8, "edges": 7, "skipped": 0, "classes": ["-1", "5"]}
    first, _, last = contents(data)
    assert first["edges"] == [(0, 0, "2"), (0, 1, "0"), (1, 0, "0"), (1, 2, "1"), (2, 1, "1")]
    assert last == {"id": "2", "target": 1, "nodes": [(6.5, "3", "0"), (7.5, "9", "1")], "edges": []}


@pytest.mark.parametrize(
    "save",
    [
        lambda t: t.replace("\n", "\r\n"),
        lambda t: "\ufeff" + t,
        str.rstrip,
        lambda t: t + "\n\n",
        lambda t: t.encode("utf-16"),
    ],
)
def test_the_way_of_saving_changes_nothing(save):
    assert dataset_of(toy("saved", save)).digest == dataset_of(toy()).digest


def test_nodes_need_not_be_grouped_by_graph():
    data = dataset_of(
        toy(
            graph_indicator="2\n1\n2\n1\n",
            A="1, 3\n4, 2\n",
            graph_labels="0\n1\n",
            node_labels="a\nb\nc\nd\n",
            node_attributes=None,
            edge_labels=None,
        )
    )
    assert [(g["nodes"], g["edges"]) for g in contents(data)] == [
        ([("b",), ("d",)], [(1, 0)]),
        ([("a",), ("c",)], [(0, 1)]),
    ]


def test_a_gap_in_the_indicator_is_dropped_and_counted(command):
    path = toy(graph_indicator="1\n1\n1\n3\n3\n3\n4\n4\n", graph_labels="-1\n7\n5\n5\n")
    assert dataset_of(path).ids.to_list() == ["0", "2", "3"]
    report = command("inspect", f"dataset.path={path}", "--json").json
    assert (report["data"]["skipped"], report["data"]["classes"]) == (1, ["-1", "5"])
    assert "Dropped 1 graph with no nodes" in report["warnings"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"A": TOY["A"].replace("4, 5", "4, 7")}, ["graph 1", "toy_A.txt, row 6", "leaves", "on_invalid=skip"]),
        ({"A": TOY["A"].replace("4, 5", "4, 70")}, ["graph 1", "toy_A.txt, row 6", "node 70"]),
        ({"A": TOY["A"].replace("1, 1", "0, 1")}, ["toy_A.txt, row 5", "count from 1"]),
        ({"A": TOY["A"][:-4]}, ["toy_A.txt, row 7", "truncated"]),
        ({"A": TOY["A"][:-2]}, ["toy_A.txt, row 7", "truncated"]),
        ({"A": TOY["A"][:-5]}, ["toy_edge_labels.txt has 7 rows", "truncated"]),
        ({"A": None}, ["toy_A.txt is missing"]),
        (
            {"node_attributes": TOY["node_attributes"].replace("3.5", "3.5, 1")},
            ["toy_node_attributes.txt, row 4", "2 values"],
        ),
        (
            {"node_attributes": TOY["node_attributes"].replace("3.5", "nan")},
            ["graph 1", "toy_node_attributes.txt, row 4", "NaN"],
        ),
        ({"node_attributes": TOY["node_attributes"].replace("7.5", "1e99")}, ["graph 2", "infinite"]),
        ({"graph_labels": "0\n1\n"}, ["toy_graph_labels.txt has 2 rows", "3 graphs"]),
        ({"graph_labels": "0\n1\n1\n0\n"}, ["toy_graph_labels.txt has 4 rows", "3 graphs"]),
        ({"graph_labels": "1\n1\n1\n"}, ["single class"]),
        ({"graph_labels": None}, ["no labels"]),
    ],
)
def test_bad_input_names_the_place_and_the_cause(command, changes, words):
    message = command("train", f"dataset.path={toy(**changes)}", status=2).err
    assert [word for word in words if word not in message] == []


@given(seed=seeds)
def test_edges_merge_only_when_everything_matches(seed):
    graphs = awkward_graphs(seed, weighted=False)
    for graph in graphs:
        graph.edge_attr = (graph.edge_attr[:, :1] > 0).float()
    listed = [
        list(zip(*g.edge_index.tolist(), g.edge_attr[:, 0].tolist(), map(str, g.edge_type.tolist()), strict=True))
        for g in graphs
    ]
    data = dataset_of(graphs)
    assert [g["edges"] for g in contents(data)] == [sorted(set(edges), key=repr) for edges in listed]
    assert data.store.content.merged_edges == sum(len(edges) - len(set(edges)) for edges in listed)
    both_ways = [sorted({*edges, *((b, a, *rest) for a, b, *rest in edges)}, key=repr) for edges in listed]
    assert [g["edges"] for g in contents(dataset_of(graphs, dataset__directed=False))] == both_ways


def test_the_degree_encoding_copes_with_a_larger_degree():
    from torch_geometric.data import Data

    from graphtrain.data.batching import GraphDataset

    def star(leaves, y):
        return Data(edge_index=np.array([range(1, leaves + 1), [0] * leaves]), num_nodes=leaves + 1, y=y)

    run, larger = run_of([star(2, 0), star(3, 1)]), dataset_of([star(3, 0), star(5000, 1)])
    small, large = (GraphDataset.of(larger, run.blueprint.features)[i].x for i in range(2))
    assert large.shape[1] == small.shape[1]
    assert small[0, 0] < large[0, 0] < 30


def test_a_changed_file_is_read_again_and_an_unchanged_one_is_not():
    first = dataset_of(toy())
    packed_at = (first.store.folder / "store.json").stat().st_mtime_ns
    assert (dataset_of(toy()).store.folder / "store.json").stat().st_mtime_ns == packed_at
    assert isinstance(first.graphs.edges.base, np.memmap)
    assert dataset_of(toy(graph_labels="-1\n6\n6\n")).task.classes == ["-1", "6"]
    assert sorted(path.name for path in Path("toy").iterdir()) == sorted(f"toy_{part}.txt" for part in TOY)


@pytest.mark.parametrize("name", ["edges", "store.json", "table.parquet"])
def test_a_damaged_store_is_named_and_packed_again(name, caplog):
    data = dataset_of(toy())
    expected, path = contents(data), data.store.folder / name
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    assert contents(dataset_of("toy")) == expected
    assert str(path) in caplog.text


def test_two_packers_at_once_share_one_store():
    path = toy().absolute()
    with ThreadPoolExecutor(4) as pool:
        assert len({(data.store.folder, data.digest) for data in pool.map(dataset_of, [path] * 4)}) == 1


@pytest.mark.parametrize("member", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt", "{absolute}"])
def test_a_zip_cannot_write_outside(member, tmp_path, cache):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(member.format(absolute=tmp_path / "escaped.txt"), "x")
    with pytest.raises(InputError, match="points outside"):
        dataset_of("bad.zip")
    assert not [*tmp_path.rglob("escaped.txt"), *cache.rglob("escaped.txt")]


def test_limits_on_zips(monkeypatch):
    whole = Path(shutil.make_archive("toy", "zip", base_dir=toy()))
    assert contents(dataset_of(whole)) == contents(dataset_of("toy"))
    Path("cut.zip").write_bytes(whole.read_bytes()[:-30])
    with zipfile.ZipFile("deep.zip", "w") as deep, zipfile.ZipFile("outer.zip", "w") as outer:
        deep.writestr("a/" * 9 + "x.txt", "x")
        outer.write(whole, "inner.zip")
    shutil.copy(whole, "large.zip")
    for name, message in (("cut", "truncated"), ("deep", "deeper than"), ("outer", "zip inside")):
        with pytest.raises(InputError, match=message):
            dataset_of(f"{name}.zip")
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 50)
    with pytest.raises(InputError, match="more than the limit"):
        dataset_of("large.zip")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A stand-in for the TUDataset site, which breaks off `cut.zip` half way."""
    shutil.make_archive("site/toy", "zip", base_dir=toy())
    write_files("site", {"page.zip": "<html>Not found</html>"})
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path != "/cut.zip":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"x" * 500)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(download, "TU_SITE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GRAPHTRAIN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("GRAPHTRAIN_DATA", str(tmp_path / "root"))
        yield requests
        server.shutdown()


def test_a_name_is_downloaded_once_and_the_data_root_comes_first(command, site):
    for _ in range(2):
        assert command("inspect", "dataset=tu", "dataset.name=toy", "--json").json["data"]["classes"] == ["-1", "5"]
    toy("root/toy", graph_labels="0\n1\n1\n")
    assert command("inspect", "dataset=tu", "dataset.name=toy", "--json").json["data"]["classes"] == ["0", "1"]
    assert site == ["/toy.zip"]


@pytest.mark.parametrize("name", ["cut", "page", "absent"])
def test_a_failed_download_leaves_nothing_and_says_where_the_file_goes(command, site, name):
    message = command("train", "dataset=tu", f"dataset.name={name}", status=2).err
    assert f"save it as {Path('cache/downloads', name + '.zip').absolute()}" in message
    assert list(Path("cache/downloads").iterdir()) == []
