"""Features that were computed from all the edges, and so would give hidden ones away."""

import re
from collections.abc import Iterator

import numpy as np
from scipy import stats

from graphtrain.data.chunks import NODE_TYPE, SMILES, named, plain_name
from graphtrain.data.dataset import Dataset
from graphtrain.data.graphs import Graphs
from graphtrain.errors import listing
from graphtrain.events import log

_STRUCTURAL = re.compile(
    r"(?<![a-z])((in|out)?degree|deg|page_?rank|clustering|centrality|betweenness|closeness|eigenvector|triangles"
    r"|coreness|core_number)(?![a-z])"
)
# RDKit works these out from the bonds.
_FROM_BONDS = ("bonds", "hydrogens", "hybridization", "aromatic", "in_ring", "chirality", "stereo", "conjugated")
_LEAST_NODES_FOR_A_DEGREE = 5
_SUSPECT_CORRELATION = 0.8


def structural_columns(data: Dataset, sample: Graphs, categorical: list[str]) -> list[str]:
    """Known by their name or format, or by being a function of the degree in `sample`."""
    is_chemical = SMILES in data.table.columns or "atomic_number" in sample.node.names
    found = [
        name
        for name in (*sample.node.names, *sample.edge.names)
        if (_STRUCTURAL.search(plain_name(name)) and not named([name], categorical))
        or (is_chemical and name in _FROM_BONDS)
        # A row of a correlation matrix.
        or (data.source.format == "matrices" and name in sample.node.names)
    ]
    suspects = []
    for name, values, degrees in _against_degrees(sample, data.source.weight):
        if _is_a_function(values, degrees):
            found.append(name)
        elif name in sample.node.number_names and abs(stats.spearmanr(values, degrees)[0]) > _SUSPECT_CORRELATION:
            suspects.append(name)
    if found := list(dict.fromkeys(found)):
        log.info("Left out, since they follow from the edges and would give hidden ones away: %s", listing(found))
    if suspects := [name for name in dict.fromkeys(suspects) if name not in found]:
        log.warning(
            "Features that go closely with the degree: %s. If they were computed from the edges, they give hidden "
            "ones away and the score flatters; leave them out with dataset.ignore",
            listing(suspects),
        )
    return found


def _against_degrees(graphs: Graphs, weight: str | None) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each column's filled cells beside each kind of degree of their nodes, where both vary."""
    sources, targets = graphs.global_edges().T
    ins, outs = (np.bincount(ends, minlength=len(graphs.node)) for ends in (targets, sources))
    kinds = [ins] if (ins == outs).all() else [ins, outs, ins + outs]
    if weight in graphs.edge.number_names:
        kinds.append(np.bincount(targets, np.nan_to_num(graphs.edge.number(weight)), len(graphs.node)))
    columns = (*graphs.node.numbers.T, *(np.where(codes < 0, np.nan, codes) for codes in graphs.node.codes.T))
    for name, values in zip(graphs.node.names, columns, strict=True):
        filled = ~np.isnan(values)
        for degrees in kinds if plain_name(name) != NODE_TYPE and filled.any() else ():
            if np.ptp(values[filled]) and np.ptp(degrees[filled]):
                yield name, values[filled], degrees[filled]


def _is_a_function(values: np.ndarray, degrees: np.ndarray) -> bool:
    _, first, inverse = np.unique(degrees, return_index=True, return_inverse=True)
    return len(degrees) >= _LEAST_NODES_FOR_A_DEGREE * len(first) and bool((values == values[first][inverse]).all())
