"""A frozen encoder's output for each graph, computed once and kept beside the store."""

from functools import partial

import numpy as np
import torch
from torch import nn

from graphtrain.data.batching import GraphDataset, in_batches
from graphtrain.data.derived import derived_array
from graphtrain.events import progress
from graphtrain.files import json_digest
from graphtrain.models.network import Network
from graphtrain.models.pretrained import Pretrained, weights_digest
from graphtrain.models.sides import SideEncoder

_AT_ONCE = 16


def use_cached_embeddings(network: nn.Module, data: GraphDataset, device: torch.device) -> None:
    sides = data.sides
    for side in network.sides.values() if isinstance(network, Network) and sides.cache else ():
        assert isinstance(side, SideEncoder) and sides.cache
        if (
            isinstance(side.encoder, Pretrained)
            and not side.encoder.backbone.finetune
            and side.name not in sides.embeddings
        ):
            # The last bits depend on the device and the threads, and a run must not depend on who filled the cache.
            key = json_digest(
                [sides.digest(side.name), weights_digest(side.encoder), device.type, torch.get_num_threads()]
            )
            sides.embeddings[side.name] = derived_array(
                sides.cache / f"{side.name}_{key[:32]}.npy",
                (len(data), side.encoder.width),
                np.float32,
                partial(_embed, side.eval(), data, device),
            )


@torch.no_grad()
def _embed(side: SideEncoder, data: GraphDataset, device: torch.device, out: np.ndarray) -> None:
    for indices in in_batches(np.arange(len(data)), _AT_ONCE):
        progress(f"Encoding each {side.name}", int(indices[0]), len(data))
        fields = {
            name: torch.from_numpy(values).to(device) for name, values in data.sides.raw(side.name, indices).items()
        }
        out[indices] = side.embed(fields).cpu().numpy()
