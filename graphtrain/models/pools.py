"""From a vector for each node to a vector for each graph."""

from torch import nn
from torch_geometric.nn import aggr


def build_pool(name: str, width: int) -> tuple[nn.Module, int]:
    """The pool, called as `pool(x, batch, dim_size=graphs)`, and the width of its output."""
    if name == "attention":
        return aggr.AttentionalAggregation(nn.Linear(width, 1)), width
    if name == "set2set":
        return aggr.Set2Set(width, processing_steps=3), 2 * width
    if name == "mean_add_max":
        return aggr.MultiAggregation(["mean", "sum", "max"]), 3 * width
    simple = {"mean": aggr.MeanAggregation, "add": aggr.SumAggregation, "max": aggr.MaxAggregation}
    return simple[name](), width
