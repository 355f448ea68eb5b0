"""From a graph's text or image to a vector."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from graphtrain.models.layers import Side
from graphtrain.models.pretrained import Pretrained

_FIELDS = {"text": ("input_ids", "attention_mask"), "image": ("image", "has_image")}
_LEAST_ROWS = 4
_ROW_MOMENTUM = 0.05


class _Standardise(nn.BatchNorm1d):
    """Batch norm, but by running statistics for a few rows, whose own would leave little more than a sign."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or len(x) >= _LEAST_ROWS:
            return super().forward(x)
        mean, variance = self.running_mean, self.running_var
        assert mean is not None and variance is not None
        with torch.no_grad():
            for row in x.float():
                variance.lerp_((row - mean).square(), _ROW_MOMENTUM)
                mean.lerp_(row, _ROW_MOMENTUM)
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


def standardised_linear(width: int, hidden: int) -> nn.Module:
    """What differs between graphs starts out tiny beside what they share, and batch norm brings it out."""
    return nn.Sequential(nn.Linear(width, hidden, bias=False), _Standardise(hidden))


class SmallText(nn.Module):
    """Word vectors, a convolution over each three, and the mean and maximum of both."""

    def __init__(self, vocabulary: int, hidden: int) -> None:
        super().__init__()
        self.words, self.conv = nn.Embedding(vocabulary, hidden), nn.Conv1d(hidden, hidden, 3, padding=1)
        # At the default of 1, a word's random start would outweigh what it learns.
        nn.init.normal_(self.words.weight, std=0.02)
        self.width = 2 * hidden

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        # Padding is zero, as is what lies beyond the ends, so its length makes no difference.
        words = self.words(ids).transpose(1, 2) * mask[:, None]
        phrases = self.conv(words).relu() * mask[:, None]
        return torch.cat([words.sum(dim=2) / mask.sum(dim=1, keepdim=True), phrases.amax(dim=2)], dim=1)


class SmallImage(nn.Module):
    """Three convolutions that each halve the size, then the mean and maximum, and a coarse grid of places."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            module
            for width, following in pairwise((3, 16, 32, 32))
            for module in (nn.Conv2d(width, following, 3, 2, 1, bias=False), nn.BatchNorm2d(following), nn.ReLU())
        ]
        self.blocks, self.width = nn.Sequential(*blocks), 32 * 5

    def forward(self, images: Tensor) -> Tensor:
        maps = self.blocks(images)
        quarters = [part.mean(dim=(2, 3)) for half in maps.chunk(2, dim=2) for part in half.chunk(2, dim=3)]
        return torch.cat([maps.amax(dim=(2, 3)), *quarters], dim=1)


class SideEncoder(nn.Module):
    """[graphs, hidden]. An empty cell never reaches the encoder, and has a learned vector of its own."""

    def __init__(self, name: str, side: Side, hidden: int) -> None:
        super().__init__()
        self.name = name
        self.encoder: Pretrained | SmallText | SmallImage
        if side.backbone:
            self.encoder = Pretrained(side.backbone)
        else:
            self.encoder = SmallText(side.vocabulary, hidden) if name == "text" else SmallImage()
        self.project = nn.Sequential(nn.LayerNorm(self.encoder.width), standardised_linear(self.encoder.width, hidden))

    def embed(self, fields: Mapping[str, Tensor]) -> Tensor:
        values, mask = (fields[name] for name in _FIELDS[self.name])
        is_text = self.name == "text"
        present = mask.any(dim=1) if is_text else mask
        vectors = torch.zeros(len(values), self.encoder.width, device=values.device)
        if present.any():
            vectors[present] = self.encoder(values[present], *[mask[present]] * is_text).to(vectors.dtype)
        return vectors

    def forward(self, batch: Batch) -> Tensor:
        cached = getattr(batch, f"{self.name}_embedding", None)
        return self.project(self.embed(batch) if cached is None else cached)
