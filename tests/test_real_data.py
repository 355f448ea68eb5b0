"""The public sets under GRAPHTRAIN_DATA, with their published counts."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import contents, dataset_of, opened, read_json, read_rows

from graphtrain.commands.loading import split_data

# graphs, nodes, edges, skipped
SETS = {
    "dataset=mutag": (188, 3371, 7442, 0),
    "dataset=proteins": (1113, 43471, 162088, 0),
    "dataset=nci1": (4110, 122747, 265506, 0),
    "dataset=enzymes": (600, 19580, 74564, 0),
    "dataset=imdb_binary": (1000, 19773, 193062, 0),
    "dataset=reddit_binary": (2000, 859254, 1991016, 0),
    "dataset.path={}/Letter-high.zip": (2250, 10507, 20250, 0),
    "dataset=bbbp": (2039, None, None, 11),
    "dataset=hiv": (41120, None, None, 7),
    "dataset=tox21": (7823, None, None, 8),
    "dataset.path={}/ogbg_molbbbp": (2039, None, None, 0),
    "dataset.path={}/formats/mutag_graphml.zip": (135, 2545, None, 0),
    "dataset.path={}/formats/mutag_gml.zip": (188, 3371, 7442, 0),
    "dataset.path={}/formats/mutag.jsonl": (188, 3371, 7442, 0),
    "dataset.path={}/formats/dblp_tables": (1000, 10868, None, 0),
}


@pytest.mark.parametrize("setting", SETS)
def test_each_set_trains_with_its_counts(command, data_root, setting):
    command("train", setting.format(data_root), "epochs=1", "out=run")
    counts = read_json("run/metrics.json")["data"]
    for name, expected in zip(("graphs", "nodes", "edges", "skipped"), SETS[setting], strict=True):
        assert expected is None or counts[name] == expected


def test_a_real_valued_target_is_refused(command, data_root):
    assert "real-valued" in command("train", f"dataset.path={data_root}/formats/freesolv.jsonl", status=2).err


def test_mutag_is_the_same_in_three_formats(command, data_root):
    def numbers(part):
        return np.loadtxt(data_root / f"MUTAG/MUTAG_{part}.txt", dtype=int, delimiter=",")

    owner, edges = numbers("graph_indicator") - 1, numbers("A") - 1
    Path("tables").mkdir()
    pl.DataFrame({"graph_id": range(188), "label": numbers("graph_labels")}).write_csv("tables/graphs.csv")
    pl.DataFrame({"graph_id": owner, "node_id": range(len(owner)), "node_label": numbers("node_labels")}).write_csv(
        "tables/nodes.csv"
    )
    pl.DataFrame(
        {"graph_id": owner[edges[:, 0]], "src": edges[:, 0], "dst": edges[:, 1], "edge_label": numbers("edge_labels")}
    ).write_csv("tables/edges.csv")
    tu, jsonl = (contents(dataset_of(data_root / "MUTAG")), contents(dataset_of(data_root / "formats/mutag.jsonl")))
    assert contents(dataset_of("tables", dataset__categorical=["node_label", "edge_label"])) == tu
    for graph in jsonl:
        graph["nodes"] = [(str(np.argmax(node)),) for node in graph["nodes"]]
        graph["edges"] = [(a, b, str(np.argmax(hot))) for a, b, *hot in graph["edges"]]
    assert jsonl == tu

    sources = [data_root / "MUTAG", data_root / "formats/mutag.jsonl", "tables"]
    for trained in sources[:2]:
        command("train", f"dataset.path={trained}", "model=gine", "epochs=2", f"out={trained.stem}")
        for i, source in enumerate(sources):
            command(
                "predict",
                trained.stem,
                source,
                "--out",
                f"{i}.csv",
                *["dataset.categorical=[node_label,edge_label]"] * (i == 2),
            )
        assert read_rows("0.csv") == read_rows("1.csv") == read_rows("2.csv")


def test_the_scaffold_split_is_ogbs_official_one(data_root):
    def parts(path, *groups, **changes):
        config, data = opened(data_root / path, *groups, **changes)
        (split,) = split_data(data, config)
        return [part.tolist() for part in (split.train, split.val, split.test)]

    official = parts("ogbg_molbbbp")
    assert list(map(len, official)) == [1631, 204, 204]
    assert (
        parts("ogbg_molbbbp", "split=scaffold")
        == parts("BBBP.csv", "split=scaffold", dataset__on_invalid="skip")
        == official
    )


def test_ogbs_codes_mean_what_our_smiles_features_mean(data_root):
    ours, theirs = (
        contents(dataset_of(data_root / "BBBP.csv", dataset__on_invalid="skip")),
        contents(dataset_of(data_root / "ogbg_molbbbp")),
    )
    same = [(a["nodes"], a["edges"]) == (b["nodes"], b["edges"]) for a, b in zip(ours, theirs, strict=True)]
    # RDKit's view of a few molecules has changed since OGB ran it.
    assert np.mean(same) > 0.9


def test_solubility_from_the_model_file_alone(command, data_root):
    command("train", f"dataset.path={data_root}/formats/solubility.train.sdf", "out=run")
    shutil.copy("run/model.safetensors", "model.safetensors")
    test_file = data_root / "formats/solubility.test.sdf"
    command("predict", "model.safetensors", test_file, "--out", "scores.csv")
    labels = dataset_of(test_file).table["SOL_classification"].to_list()
    accuracy = np.mean([row["prediction"] == label for row, label in zip(read_rows("scores.csv"), labels, strict=True)])
    assert len(labels) == 257
    assert accuracy > max(Counter(labels).values()) / 257 + 0.15
    assert command("evaluate", "run", f"dataset.path={test_file}", "--json").json["test"]["accuracy"] == pytest.approx(
        accuracy
    )
    warnings = command("inspect", f"dataset.path={test_file}", "--json").json["warnings"]
    assert any("column SOL gives the label" in warning for warning in warnings)


def test_inspect_counts_nci1s_isolated_nodes(command, data_root):
    statistics = command("inspect", "dataset=nci1", "--json").json["statistics"]
    assert (statistics["isolated_nodes"], statistics["class_counts"]) == (428, {"0": 2053, "1": 2057})
