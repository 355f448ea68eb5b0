"""Features that were computed from all the edges, and so would give hidden ones away."""

import re

import numpy as np

from graphtrain.data.chunks import SMILES, plain_name
from graphtrain.data.dataset import Dataset
from graphtrain.data.graphs import Graphs

_STRUCTURAL = r"(.*[_/])?((in|out)?degree|deg|pagerank|clustering|centrality|betweenness|closeness|triangles)(\[\d+\])?"
# RDKit works these out from the bonds.
_FROM_BONDS = ("bonds", "hydrogens", "hybridization", "aromatic", "in_ring", "chirality", "stereo", "conjugated")
_LEAST_NODES_FOR_A_DEGREE = 5


def structural_columns(data: Dataset, sample: Graphs) -> list[str]:
    """Known by their name or format, or by being a function of the degree in `sample`."""
    is_chemical = SMILES in data.table.columns or "atomic_number" in sample.node.names
    by_name = [
        name
        for name in (*sample.node.names, *sample.edge.names)
        if re.fullmatch(_STRUCTURAL, plain_name(name))
        or (is_chemical and name in _FROM_BONDS)
        # A row of a correlation matrix.
        or name.startswith("profile[")
    ]
    sources, targets = sample.global_edges().T
    ins, outs = (np.bincount(ends, minlength=len(sample.node)) for ends in (targets, sources))
    return list(
        dict.fromkeys(by_name + [name for degrees in (ins, outs, ins + outs) for name in _following(sample, degrees)])
    )


def _following(graphs: Graphs, degrees: np.ndarray) -> list[str]:
    """The columns that vary, but never between two nodes of one degree."""
    _, first, inverse = np.unique(degrees, return_index=True, return_inverse=True)
    if len(degrees) < _LEAST_NODES_FOR_A_DEGREE * len(first):
        return []
    columns = zip(graphs.node.names, (*graphs.node.numbers.T, *graphs.node.codes.T), strict=True)
    return [
        name for name, values in columns if (values == values[first][inverse]).all() and (values != values[0]).any()
    ]
