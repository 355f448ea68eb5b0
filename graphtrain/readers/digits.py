"""scikit-learn's handwritten digits as graphs (Alpaydin and Kaynak, 1998). They need no network."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from graphtrain.data.chunks import WHERE, Chunk, Source, from_edge_lists
from graphtrain.data.graphs import Columns


def read() -> Iterator[Chunk]:
    """A node for each inked pixel, and an edge between pixels that touch by a side or a corner."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    edges = []
    for image in digits.images:
        pixels = np.argwhere(image)
        edges.append(np.argwhere(np.abs(pixels[:, None] - pixels).max(axis=2) == 1))
    graph, row, column = np.nonzero(digits.images)
    intensity = {"intensity": digits.images[graph, row, column] / 16}
    node = Columns.of(len(graph), intensity, {"row": pl.Series(row), "column": pl.Series(column)})
    graphs = from_edge_lists(np.bincount(graph).tolist(), edges, node, Columns.of(sum(map(len, edges))))
    table = pl.DataFrame({"label": digits.target.astype(str)}).with_columns(pl.lit("digits").alias(WHERE))
    yield Chunk(graphs, table, Source("built in", directed=False, labels=["label"]))
