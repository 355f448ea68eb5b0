"""Packing and reopening data, and how cost grows with its size."""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.processes import Cost, data_root, measure

_OPEN_TWICE = """
import json, sys, time
from graphtrain.commands.loading import open_data
from graphtrain.config import Composer
config, times = Composer().compose(sys.argv[1:]), []
for _ in range(2):
    start = time.perf_counter()
    open_data(config)
    times.append(time.perf_counter() - start)
print(json.dumps(times))
"""
_FROM_SMILES = """
import csv, sys, time
from torch_geometric.utils import from_smiles
start = time.perf_counter()
graphs = [from_smiles(row["smiles"]) for row in csv.DictReader(open(sys.argv[1]))]
print(time.perf_counter() - start)
"""
_NODES = 25


def write_tables(folder: Path, graphs: int, reach: int = 1) -> None:
    """Molecule-sized rings: 25 nodes, each joined to the next `reach`. Rows are shuffled in blocks."""
    folder.mkdir()
    random = np.random.default_rng(0)
    labels = random.integers(2, size=graphs)
    pl.DataFrame({"graph_id": np.arange(graphs), "label": labels}).write_csv(folder / "graphs.csv")
    with (folder / "nodes.csv").open("wb") as nodes, (folder / "edges.csv").open("wb") as edges:
        for first in range(0, graphs, 100_000):
            graph, node = np.divmod(first * _NODES + random.permutation(min(100_000, graphs - first) * _NODES), _NODES)
            element = pl.Series(list("CNOSF")).gather(random.integers(4, size=len(node)) + labels[graph])
            node_columns = {"node_id": node, "element": element, "charge": random.normal(size=len(node)).round(3)}
            pl.DataFrame({"graph_id": graph} | node_columns).write_csv(nodes, include_header=first == 0)
            for step in range(1, reach + 1):
                ends = {"graph_id": graph, "src_id": node, "dst_id": (node + step) % _NODES}
                weighted = pl.DataFrame(ends | {"weight": random.random(len(node)).round(3)})
                weighted.write_csv(edges, include_header=first == 0 and step == 1)


def _pack(setting: str, cache: Path) -> tuple[float, float, Cost]:
    """Seconds to pack and to reopen, without start-up."""
    cost = measure("-c", _OPEN_TWICE, setting, cache=cache)
    pack, reopen = json.loads(cost.output)
    return pack, reopen, cost


def main(only: str) -> None:
    """packing HIV.csv beside PyG's from_smiles, and tables of 1 to 10 million edges"""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if only in "hiv":
            pack, reopen, _ = _pack("dataset=hiv", folder / "cache")
            theirs = float(measure("-c", _FROM_SMILES, data_root() / "HIV.csv").output)
            print(
                f"HIV.csv: from_smiles {theirs:.1f} s, graphtrain {pack:.1f} s, reopened in {reopen:.2f} s", flush=True
            )
        for millions, reach in ((1, 2), (10, 2), (10, 1)):
            title = f"{millions} million rows of edges, {reach} a node"
            if only in title:
                data = folder / f"{millions}_{reach}"
                write_tables(data, millions * 10**6 // (_NODES * reach), reach)
                pack, reopen, cost = _pack(f"dataset.path={data}", folder / "cache")
                print(f"{title}: {pack:.1f} s, {cost.resident_mb:.0f} MB, reopened in {reopen:.2f} s", flush=True)


def scale(only: str) -> None:
    """packing and training on 100,000 and 1,000,000 generated graphs"""
    results = []
    for graphs in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_tables(folder / "data", graphs)
            setting = f"dataset.path={folder / 'data'}"
            pack, _, packing = _pack(setting, folder / "cache")
            training = measure(
                "-m",
                "graphtrain",
                "train",
                setting,
                "epochs=3",
                "device=cpu",
                f"out={folder / 'run'}",
                cache=folder / "cache",
            )
            epoch = float(np.median(pl.read_csv(folder / "run/history.csv")["epoch_seconds"].to_numpy()))
        results.append((pack, epoch))
        memory = f"anonymous memory {packing.anonymous_mb:.0f} MB packing and {training.anonymous_mb:.0f} MB training"
        print(
            f"{graphs:,} graphs: packing {pack:.1f} s, epoch {epoch:.2f} s, whole run {training.seconds:.0f} s, "
            f"{memory}",
            flush=True,
        )
    print("growth: packing {:.1f} times, epoch {:.1f} times".format(*np.divide(results[1], results[0])))
