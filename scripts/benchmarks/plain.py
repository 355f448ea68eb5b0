"""The loop that people write by hand, with nothing from graphtrain.

As a script, it trains the canonical GCN on the folds of a TU set: plain.py FOLDER FOLDS EPOCHS
"""

import copy
import json
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.io import read_tu_data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool


class GCN(nn.Module):
    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, hidden), GCNConv(hidden, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, batch: Batch) -> Tensor:
        x = self.first(batch.x, batch.edge_index).relu()
        x = self.second(x, batch.edge_index).relu()
        return self.head(global_mean_pool(x, batch.batch, batch.num_graphs))


class GAT(nn.Module):
    """graphtrain's default GAT: three residual layers with batch norm."""

    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.convs = nn.ModuleList(GATConv(hidden, hidden // 4, heads=4) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(hidden) for _ in range(3))

    def forward(self, batch: Batch) -> Tensor:
        x = self.project(batch.x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, batch.edge_index)).relu()
        return self.head(global_mean_pool(x, batch.batch, batch.num_graphs))


def train_epoch(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer, device: str = "cpu") -> float:
    model.train()
    total = 0.0
    for batch in loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        total += loss.item() * batch.num_graphs
    return total / len(loader.dataset)


@torch.no_grad()
def score(model: nn.Module, graphs: list[Data]) -> tuple[float, float]:
    model.eval()
    logits = torch.cat([model(batch) for batch in DataLoader(graphs, 32)])
    targets = torch.cat([graph.y for graph in graphs])
    return float(nn.functional.cross_entropy(logits, targets)), float((logits.argmax(1) == targets).float().mean())


def main(folder: Path, folds: Path, epochs: int) -> None:
    dataset = InMemoryDataset()
    dataset.data, dataset.slices, _ = read_tu_data(str(folder), folder.name)
    graphs, accuracies = list(dataset), []
    for fold in json.loads(folds.read_text()):
        inner = fold["model_selection"][0]
        train, val, test = ([graphs[i] for i in part] for part in (inner["train"], inner["validation"], fold["test"]))
        torch.manual_seed(0)
        model, best = GCN(dataset.num_features, 64, dataset.num_classes), float("inf")
        loader, optimizer = (DataLoader(train, 32, shuffle=True), torch.optim.Adam(model.parameters(), 0.01))
        for _ in range(epochs):
            train_epoch(model, loader, optimizer)
            if (loss := score(model, val)[0]) < best:
                best, weights = loss, copy.deepcopy(model.state_dict())
        model.load_state_dict(weights)
        accuracies.append(score(model, test)[1])
    print(json.dumps({"accuracy": sum(accuracies) / len(accuracies)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
