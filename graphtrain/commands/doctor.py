"""`graphtrain doctor`: does every layer and pool give the right numbers on every device?"""

import copy
import gc
import importlib.util
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch_geometric import nn as geometric
from torch_geometric.data import Batch, Data, HeteroData

from graphtrain.config import Composer
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.events import progress
from graphtrain.models.building import build_network, scratch_temp_folder
from graphtrain.models.hetero import HeteroNetwork
from graphtrain.models.layers import LAYERS, TypedEdges, Widths
from graphtrain.runs.provenance import versions
from graphtrain.schema import ModelSpec

# Of the largest value. Rounding in float32 comes to about 1e-6.
TOLERANCE = 1e-3
LEAK_MB = 16
EXTRAS = {
    "chem": "rdkit",
    "tune": "optuna",
    "hf": "transformers",
    "joblib": "hydra_plugins.hydra_joblib_launcher",
    "submitit": "submitit",
    "tensorboard": "tensorboard",
    "mlflow": "mlflow",
    "wandb": "wandb",
}
_WIDTH, _EDGE_WIDTH, _RELATIONS, _CLASSES = 8, 3, 3, 3
_TYPED_EDGES = ("a", "to", "b")


@dataclass(frozen=True)
class Check:
    name: str
    device: str
    ok: bool
    detail: str


class Chain(nn.Module):
    """RGCNConv, GATConv, GraphConv, Linear."""

    def __init__(self) -> None:
        super().__init__()
        self.rgcn = geometric.RGCNConv(_WIDTH, 32, _RELATIONS)
        self.gat = geometric.GATConv(32, 8, heads=4)
        self.graphconv = geometric.GraphConv(32, 32)
        self.linear = nn.Linear(32, _CLASSES)

    def forward(self, batch: Batch) -> Tensor:
        x = self.rgcn(batch.x, batch.edge_index, batch.edge_type).relu()
        x = self.graphconv(self.gat(x, batch.edge_index).relu(), batch.edge_index).relu()
        return self.linear(geometric.global_mean_pool(x, batch.batch, batch.num_graphs))


def doctor(device: str, soak_steps: int) -> dict[str, Any]:
    devices = [torch.device("cpu")]
    if device == "auto" and torch.cuda.is_available():
        devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    elif device not in ("auto", "cpu"):
        devices.append(resolve_device(device))
    checks = [] if device == "cpu" else [_gpu_check()]
    with computing(None), scratch_temp_folder(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for target in devices:
            checks += [_compare(name, build, target) for name, build in _networks()]
            # A device that cannot run the chain has been reported already.
            if soak_steps and checks[-1].ok:
                checks.append(soak(Chain(), target, soak_steps))
    return {
        "versions": versions() | {"cuda": torch.version.cuda},
        "devices": {str(d): torch.cuda.get_device_name(d) if d.type == "cuda" else "CPU" for d in devices},
        "extras": {extra: _is_installed(module) for extra, module in EXTRAS.items()},
        "checks": [asdict(check) for check in checks],
        "ok": all(check.ok for check in checks),
    }


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _gpu_check() -> Check:
    if torch.cuda.is_available():
        return Check("GPU", "cuda", True, f"torch finds {torch.cuda.device_count()}")
    listed = ""
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=20, check=True).stdout
    if "GPU" not in listed:
        return Check("GPU", "none", True, "there is no GPU, so only the CPU is checked")
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a CPU build. Install a CUDA build: see pytorch.org/get-started"
    else:
        cause = (
            f"torch cannot use it. Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        )
    return Check("GPU", "cuda", False, f"this machine has a GPU, but {cause}")


def _networks() -> Iterator[tuple[str, Callable[[], nn.Module]]]:
    for name, layer in LAYERS.items():
        widths = Widths(_WIDTH, _EDGE_WIDTH if "edge_attr" in layer.inputs else 0, _RELATIONS)
        if name == "hetero":
            widths = Widths(
                0, types={"a": _WIDTH, "b": _WIDTH}, typed_edges=(TypedEdges(_TYPED_EDGES, _EDGE_WIDTH, True),)
            )
        yield (f"layer {name}", partial(build_network, ModelSpec(layer=name, hidden=16), "mean", widths, _CLASSES))
    for norm in ("batch", "layer", "graph"):
        yield (
            f"norm {norm}",
            partial(build_network, ModelSpec(hidden=16, norm=norm), "mean", Widths(_WIDTH), _CLASSES),
        )
    composer = Composer()
    for pool in dict.fromkeys(composer.compose([f"pool={name}"]).pool.name for name in composer.choices("pool")):
        yield (
            f"pool {pool}",
            partial(build_network, ModelSpec(layer="mlp", hidden=16), pool, Widths(_WIDTH), _CLASSES),
        )
    yield "chain RGCNConv, GATConv, GraphConv, Linear", Chain


def _batch(device: torch.device, dtype: torch.dtype, typed: bool = False) -> Batch:
    generator = np.random.default_rng(0)

    def numbers(*shape: int) -> Tensor:
        return torch.tensor(generator.random(shape, dtype=np.float32), dtype=dtype)

    graphs = [
        Data(
            x=numbers(nodes, _WIDTH) - 0.5,
            edge_index=torch.tensor(generator.integers(nodes, size=(2, edges))),
            edge_attr=numbers(edges, _EDGE_WIDTH),
            edge_weight=numbers(edges) + 0.5,
            edge_type=torch.tensor(generator.integers(_RELATIONS, size=edges)),
        )
        for nodes, edges in ((12, 30), (1, 0), (25, 70), (4, 0))
    ]
    if typed:
        graphs = [
            HeteroData(
                {
                    "a": {"x": g.x},
                    "b": {"x": -g.x},
                    _TYPED_EDGES: {"edge_index": g.edge_index, "edge_attr": g.edge_attr},
                }
            )
            for g in graphs
        ]
    return Batch.from_data_list(graphs).to(device)


def _results(network: nn.Module, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The outputs, and all gradients as one vector."""
    network = copy.deepcopy(network).to(device, dtype)
    outputs = network(_batch(device, dtype, isinstance(network, HeteroNetwork)))
    outputs.square().sum().backward()
    gradients = torch.cat(
        [torch.zeros_like(p).ravel() if p.grad is None else p.grad.ravel() for p in network.parameters()]
    )
    return outputs.detach().double().cpu(), gradients.double().cpu()


def _compare(name: str, build: Callable[[], nn.Module], device: torch.device) -> Check:
    remedy = "Reinstall torch and torch_geometric in versions that match each other" + " and the GPU's driver" * (
        device.type == "cuda"
    )
    try:
        torch.manual_seed(0)
        network = build()
        pairs = zip(
            _results(network, device, torch.float32), _results(network, torch.device("cpu"), torch.float64), strict=True
        )
        errors = [float((found - exact).abs().max() / exact.abs().max()) for found, exact in pairs]
    except Exception as error:
        return Check(
            name,
            str(device),
            False,
            f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}. {remedy}",
        )
    detail = f"relative error {errors[0]:.0e} in outputs, {errors[1]:.0e} in gradients"
    ok = all(error <= TOLERANCE for error in errors)
    return Check(name, str(device), ok, detail if ok else f"{detail}, above {TOLERANCE:.0e}. {remedy}")


def soak(network: nn.Module, device: torch.device, steps: int) -> Check:
    network, batch = network.to(device), _batch(device, torch.float32)
    optimizer = torch.optim.Adam(network.parameters())

    def memory_after(count: int) -> np.ndarray:
        for step in range(count):
            progress("Soaking", step, count)
            optimizer.zero_grad()
            network(batch).square().sum().backward()
            optimizer.step()
        gc.collect()
        return (
            np.array(
                [
                    psutil.Process().memory_info().rss,
                    torch.cuda.memory_allocated(device) if device.type == "cuda" else 0,
                ]
            )
            / 2**20
        )

    # Allocators and libraries take their share during the first steps.
    before = memory_after(20)
    host, gpu = memory_after(steps) - before
    detail = f"memory grew by {host:.1f} MB" + f", and by {gpu:.1f} MB on the GPU" * (device.type == "cuda")
    ok = bool(host <= LEAK_MB and gpu <= 1)
    return Check(
        f"soak of {steps} steps",
        str(device),
        ok,
        detail if ok else f"{detail}: a leak. Try other versions of torch and torch_geometric",
    )
