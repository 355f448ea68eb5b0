"""The backbone for graphs with types. The nodes of all types lie in one matrix, type after type."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from graphtrain.models.network import Network, Nodes
from graphtrain.models.pools import build_pool


class HeteroNetwork(Network):
    def _build_projection(self) -> Any:
        return nn.ModuleList(nn.Linear(width, self.spec.hidden) for width in self.widths.types.values())

    def _build_pool(self, width: int) -> tuple[Any, int]:
        pools = [build_pool(self.pool_name, width) for _ in self.widths.types]
        return nn.ModuleList(pool for pool, _ in pools), sum(pooled for _, pooled in pools)

    def _stores(self, batch: Batch) -> list[Any]:
        return [batch.get_node_store(name) for name in self.widths.types]

    def _read(self, batch: Batch) -> Nodes:
        stores = self._stores(batch)
        x = torch.cat([project(store.x) for project, store in zip(self.project, stores, strict=True)])
        inputs = {
            "sizes": [len(store.x) for store in stores],
            "edges": [batch.get_edge_store(*relation.key) for relation in self.widths.typed_edges],
        }
        return Nodes(x, inputs, torch.cat([store.batch for store in stores]), batch.num_graphs)

    def embed(self, batch: Batch) -> Tensor:
        stores = self._stores(batch)
        parts = self.node_states(batch).split([len(store.x) for store in stores])
        return torch.cat(
            [
                pool(x, store.batch, dim_size=batch.num_graphs)
                for pool, x, store in zip(self.pool, parts, stores, strict=True)
            ],
            dim=1,
        )
