"""The backbone with a head for pairs of nodes in place of the pool."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch

from graphtrain.models.network import Network


class LinkNetwork(Network):
    def _build_pool(self, width: int) -> tuple[Any, int]:
        assert self.widths.pairs is not None
        return None, (3 if self.widths.pairs.directed else 2) * width + self.widths.pairs.features

    @property
    def reads_pair_features(self) -> bool:
        return bool(self.widths.pairs and self.widths.pairs.features)

    def pair_vectors(self, states: Tensor, ends: Tensor, pair_attr: Tensor | None) -> Tensor:
        """Without direction, a pair and its reverse get the same vector."""
        assert self.widths.pairs is not None
        source, target = states.index_select(0, ends[0]), states.index_select(0, ends[1])
        own = [source, target] if self.widths.pairs.directed else [source + target]
        return torch.cat([source * target, *own, *([] if pair_attr is None else [pair_attr])], dim=1)

    def embed(self, batch: Batch) -> Tensor:
        return self.pair_vectors(self.node_states(batch), batch.edge_label_index, getattr(batch, "pair_attr", None))

    def classify(self, pooled: Tensor, batch: Batch) -> Tensor:
        return self.score(pooled, self.context(batch), batch.edge_label_index_batch)

    def score(self, vectors: Tensor, context: list[Tensor], graph_of: Tensor) -> Tensor:
        """[pairs, 2] logits"""
        return self.decide(vectors, [part.index_select(0, graph_of) for part in context])
