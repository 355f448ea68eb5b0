"""Positions for drawing one graph."""

from dataclasses import dataclass
from itertools import chain, islice

import networkx as nx
import numpy as np

from graphtrain.data.graphs import Graphs

MOST_NODES = 80
_MOST_EDGES = 600
_COLOURS = (
    "#1f6fb2",
    "#d9730d",
    "#2e8b57",
    "#c0392b",
    "#7d5ba6",
    "#8c6d46",
    "#d16ba5",
    "#6b7280",
    "#a3a51b",
    "#17a2b8",
)


@dataclass(frozen=True)
class Drawing:
    """In a square from 0 to 100. A node has a colour and a name from its first category."""

    nodes: list[tuple[float, float, str, str]]
    edges: list[tuple[float, float, float, float]]
    left_out: int
    marked: list[tuple[float, float, float, float]]


def draw(graph: Graphs, pair: list[int]) -> Drawing:
    """`pair` is two nodes to mark, or empty."""
    whole = nx.empty_graph(len(graph.node))
    whole.add_edges_from((a, b) for a, b in graph.edges.tolist() if a != b)
    shown = whole
    if len(whole) > MOST_NODES:
        nearest_first = nx.bfs_layers(whole, pair or [max(whole, key=whole.degree)])
        shown = whole.subgraph(islice(chain.from_iterable(nearest_first), MOST_NODES))
    # Unconnected parts would otherwise fly apart and leave the rest a dot.
    distances = dict(nx.shortest_path_length(shown))
    far = 1 + max(max(row.values()) for row in distances.values()) / 2
    layout = nx.kamada_kawai_layout(
        shown, dist={a: {b: row.get(b, far) for b in shown} for a, row in distances.items()}
    )
    points = np.array(list(layout.values()))
    points = points - (points.max(axis=0) + points.min(axis=0)) / 2
    place = dict(zip(layout, (50 + 45 * points / max(np.abs(points).max(), 1e-9)).round(1).tolist(), strict=True))

    name, values = next(iter(graph.node.categories.items()), ("", []))
    nodes = []
    for node, (x, y) in place.items():
        code = int(graph.node.codes[node, 0]) if values else -1
        nodes.append((x, y, _COLOURS[max(code, 0) % len(_COLOURS)], f"{name}: {values[code]}" if code >= 0 else ""))
    edges, marked = (
        [(place[a][0], place[a][1], place[b][0], place[b][1]) for a, b in lines]
        for lines in (islice(shown.edges, _MOST_EDGES), [pair] * (len(pair) == 2))
    )
    return Drawing(nodes, edges, len(whole) - len(shown), marked)
