"""Tables, as people save them."""

import gzip
import io
import random
import shutil
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from samples import contents, dataset_of, run_of, write_files

from graphtrain.errors import InputError
from graphtrain.readers import text
from graphtrain.readers.sheets import Sheet
from graphtrain.schema import ReadOptions
from graphtrain.spreadsheet import write_csv

CLEAN = {
    "graphs": "graph_id,label,age\n007,sûr,31\nNA,toxique,40\n7,sûr,52\n",
    "nodes": "graph_id,node_id,mass,kind\n007,a,1.5,Na\n007,b,,NA\n007,c,2.25,C\nNA,1,3,C\nNA,01,-4.5,\n7,x,0.5,C\n",
    "edges": "graph_id,source,target,weight\n007,a,b,0.5\n007,c,b,2\nNA,1,01,1.25\n",
}
EXPECTED = [
    {
        "id": "007",
        "target": 0,
        "nodes": [(1.5, "Na"), (None, "NA"), (2.25, "C")],
        "edges": [(0, 1, 0.5), (1, 0, 0.5), (1, 2, 2.0), (2, 1, 2.0)],
    },
    {"id": "NA", "target": 1, "nodes": [(-4.5, None), (3.0, "C")], "edges": [(0, 1, 1.25), (1, 0, 1.25)]},
    {"id": "7", "target": 0, "nodes": [(0.5, "C")], "edges": []},
]


def tables(folder="tables", save=lambda t: t, ending=".csv", **changes):
    return write_files(
        folder, {name + ending: save(content) for name, content in (CLEAN | changes).items() if content is not None}
    )


def with_header(change):
    return lambda t: change(t.split("\n", 1)[0]) + "\n" + t.split("\n", 1)[1]


SAVED = {
    "clean": lambda t: t,
    "semicolons and decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "tabs and decimal commas": lambda t: t.replace(",", "\t").replace(".", ","),
    "byte-order mark": lambda t: "\ufeff" + t,
    "UTF-16": lambda t: t.encode("utf-16"),
    "Windows-1252": lambda t: t.encode("cp1252"),
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "CR": lambda t: t.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n") + ",,\n",
    "title": lambda t: "Export of 3 May, by the lab\n\n" + t,
    "padded title": lambda t: "Export" + "," * t.split("\n")[0].count(",") + "\n" + t,
    "headers": with_header(lambda h: h.upper().replace("_", " ").replace(",", " , ")),
    "other names": with_header(lambda h: h.replace("source", "from").replace("target", "to").replace("node_id", "id")),
    "quotes": lambda t: "".join('"' + line.replace(",", '","') + '"\n' for line in t.splitlines()),
    "spaces": lambda t: t.replace(",", ", "),
    "written index": lambda t: "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(t.splitlines())),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_graphs(way):
    data = dataset_of(tables("my data, é [1] (2)", SAVED[way]))
    assert contents(data) == EXPECTED
    assert (data.task.classes, data.source.weight.lower()) == (["sûr", "toxique"], "weight")


def frames():
    return {
        name: pl.read_csv(io.StringIO(content), schema_overrides={"graph_id": pl.String})
        for name, content in CLEAN.items()
    }


def test_parquet_excel_zip_and_gzip():
    Path("parquet").mkdir()
    with xlsxwriter.Workbook("book.xlsx") as book:
        for name, frame in frames().items():
            frame.write_parquet(f"parquet/{name}.parquet")
            frame.write_excel(book, name.title(), position="B3")
    shutil.make_archive("tables", "zip", base_dir=tables())
    for path in (
        "parquet",
        "book.xlsx",
        "tables.zip",
        tables("packed", lambda t: gzip.compress(t.encode()), ".csv.gz"),
    ):
        assert contents(dataset_of(path)) == EXPECTED


@pytest.mark.parametrize("seed", range(3))
def test_row_order_and_piece_size_change_nothing(seed, monkeypatch):
    def shuffled(content):
        header, *rows = content.splitlines(keepends=True)
        return header + "".join(random.Random(seed).sample(rows, len(rows)))

    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    monkeypatch.setattr("graphtrain.data.graphs.BLOCK_SIZE", 3)
    assert contents(dataset_of(tables(nodes=shuffled(CLEAN["nodes"]), edges=shuffled(CLEAN["edges"])))) == EXPECTED


def test_dgls_layout_is_directed_and_has_vectors():
    meta = (
        "dataset_name: d\nedge_data:\n- file_name: e.csv\nnode_data:\n- file_name: n.csv\ngraph_data:\n  file_name: "
        "g.csv\n"
    )
    nodes = 'graph_id,node_id,train_mask,feat\n0,0,True,"0.5, 1"\n0,1,False,"2, -3e-1"\n1,0,True,"4,5"\n'
    files = {
        "meta.yaml": meta,
        "e.csv": "graph_id,src_id,dst_id\n0,1,0\n",
        "n.csv": nodes,
        "g.csv": "graph_id,label\n0,0\n1,1\n",
    }
    first, second = contents(dataset_of(write_files("dgl", files)))
    assert (first["edges"], first["nodes"][1], second["nodes"]) == ([(1, 0)], pytest.approx((2, -0.3)), [(4, 5)])
    assert contents(dataset_of("dgl", dataset__directed=False))[0]["edges"] == [(0, 1), (1, 0)]


def test_without_a_nodes_table_the_edges_name_the_nodes():
    data = dataset_of(tables(nodes=None))
    assert data.counts() | {"classes": None} == {"graphs": 2, "nodes": 5, "edges": 6, "skipped": 1, "classes": None}


def test_columns_can_be_named_ignored_and_made_categories():
    path = tables(
        edges="case,p,q,strength\n007,a,b,3\n",
        nodes=CLEAN["nodes"].replace("graph_id", "case"),
        graphs=CLEAN["graphs"].replace("graph_id", "case"),
    )
    with pytest.raises(InputError, match=r"dataset\.columns\.graph=NAME"):
        dataset_of(path)
    roles = {"graph": "case", "source": "p", "target": "q", "weight": "strength"}
    data = dataset_of(path, dataset__columns=roles, dataset__ignore=["kind"], dataset__categorical=["Mass"])
    assert (data.source.weight, contents(data)[0]["nodes"]) == ("strength", [("1.5",), (None,), ("2.25",)])


def test_scaling_imputing_and_what_is_never_a_feature(caplog):
    caplog.set_level("INFO", "graphtrain")
    nodes = "".join(
        f"{line},{extra}\n"
        for line, extra in zip(CLEAN["nodes"].splitlines(), ["note,split,paper_id", *[",train,4"] * 6], strict=True)
    )
    run = run_of(tables(nodes=nodes))
    mass = run.graphs.encoded.x.values[:, 0]
    assert run.blueprint.features.node.names == ["mass", "kind"]
    assert (mass[1], mass.mean(), mass[mass != 0].std()) == pytest.approx((0, 0, 1), abs=1e-6)
    assert run.blueprint.features.graph is None
    for words in ("1 cell of mass", "empty in every training graph: note"):
        assert words in caplog.text
    assert run_of("tables", dataset__graph_features=["age"]).graphs.graph_attr.std() == pytest.approx(1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"edges": CLEAN["edges"] + "7,x,y,1\n"}, ["graph 7", "unknown node 'y'", "edges.csv, row 5"]),
        ({"edges": CLEAN["edges"] + "8,x,y,1\n"}, ["graph '8'", "no label", "edges.csv, row 5"]),
        ({"edges": CLEAN["edges"] + "7,x"}, ["edges.csv, row 5", "truncated"]),
        ({"edges": CLEAN["edges"] + '7,x,"x,1\n'}, ["edges.csv, row 5", "quotes"]),
        ({"edges": CLEAN["edges"] + "7,x,x,-1\n"}, ["graph 7", "negative", "graphconv"]),
        ({"nodes": CLEAN["nodes"] + "7,x,1,C\n"}, ["node id 'x' is a duplicate", "nodes.csv, row 8"]),
        ({"nodes": CLEAN["nodes"] + "7,y,heavy,C\n"}, ["mass", "'heavy'", "nodes.csv, row 8", "dataset.categorical"]),
        ({"nodes": CLEAN["nodes"] + "7,y,inf,C\n"}, ["mass is NaN or infinite", "nodes.csv, row 8"]),
        ({"nodes": 'graph_id,node_id,mass\n7,x,"1,234"\n'}, ["'1,234'", "two ways", "dataset.decimal"]),
        (
            {"nodes": 'graph_id,node_id,feat\n7,x,"1, 2"\n7,y,"1, 2, 3"\n', "edges": "graph_id,src,dst\n"},
            ["3 values where others have 2", "row 3"],
        ),
        ({"nodes": "graph_id,node_id,Mass,mass\n"}, ["more than one column called mass"]),
        ({"graphs": CLEAN["graphs"] + "7,sûr,1\n"}, ["'7' is a duplicate", "graphs.csv, rows 4, 5"]),
        ({"graphs": CLEAN["graphs"].replace("7,sûr,52", "7,,52")}, ["graph 7", "graphs.csv, row 4", "no label"]),
        ({"graphs": "graph_id,p,q\n007,0,1\nNA,1,0\n7,1,1\n"}, ["could be the label: p, q"]),
        ({"graphs": ""}, ["graphs.csv is empty"]),
    ],
)
def test_bad_tables_name_the_file_and_row(changes, words):
    with pytest.raises(InputError) as error:
        run_of(tables(**changes))
    assert [word for word in words if word not in str(error.value)] == []


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_the_decimal_key_settles_an_ambiguous_number(decimal, value):
    path = tables(nodes='graph_id,node_id,mass\n7,x,"1,234"\nNA,x,1\n', edges="graph_id,src,dst\n")
    assert contents(dataset_of(path, dataset__decimal=decimal))[1]["nodes"] == [(pytest.approx(value),)]


def test_formulas_are_escaped_and_numbers_are_not():
    write_csv(
        Path("out.csv"), [pl.DataFrame({"id": ["=1+1", "@x", "-x", "+1+1", "-1", "+", "-", "-1.5e3", "a=b", "'=q"]})]
    )
    assert Path("out.csv").read_text().split() == [
        "id",
        "'=1+1",
        "'@x",
        "'-x",
        "'+1+1",
        "-1",
        "+",
        "-",
        "-1.5e3",
        "a=b",
        "''=q",
    ]


@given(st.lists(st.text("=+-@'\",;a1é", min_size=1), min_size=1, max_size=6))
def test_our_reader_undoes_our_writer(ids):
    write_csv(Path("out.csv"), [pl.DataFrame({"id": ids, "label": "x"})])
    assert pl.concat(Sheet(Path("out.csv"), ReadOptions()).pieces(verbatim=["id"]))["id"].to_list() == ids


def test_a_test_file_may_spell_its_headers_otherwise():
    data = dataset_of(tables(), dataset__test_path=str(tables("test", SAVED["headers"])))
    assert [graph | {"id": graph["id"].removeprefix("test/")} for graph in contents(data)] == EXPECTED * 2


def test_written_indices_are_not_features_and_a_pair_is_not_a_decimal():
    path = tables(nodes=None, edges="Unnamed: 0;EdgeID;graph_id;src;dst;feat\n0;5;007;a;b;1,0\n1;6;NA;a;b;0,1\n")
    with pytest.raises(InputError, match="two ways"):
        dataset_of(path)
    assert dataset_of(path, dataset__decimal=".").graphs.edge.names == ["feat[0]", "feat[1]"]


def test_node_ids_written_as_floats_and_suspicious_but_valid_files(command):
    assert contents(dataset_of(tables(edges=CLEAN["edges"].replace("NA,1,", "NA,1.0,")))) == EXPECTED
    path = tables(edges="graph_id,src,dst\n", graphs=CLEAN["graphs"].replace("7,sûr,52", "7,Toxique,52"))
    warnings = "".join(command("inspect", f"dataset.path={path}", "--json").json["warnings"])
    assert "kept apart: Toxique, toxique" in warnings
    assert "No graph has an edge" in warnings
