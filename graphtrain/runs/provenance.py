"""What a run depended on, apart from its config."""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from graphtrain.engines.devices import available_cores
from graphtrain.files import file_digest, source_digest
from graphtrain.models.layers import import_class
from graphtrain.schema import Config
from graphtrain.version import __version__

_PACKAGES = (
    "torch",
    "torch_geometric",
    "lightning",
    "torchmetrics",
    "hydra-core",
    "numpy",
    "scipy",
    "scikit-learn",
    "polars",
    "numba",
    "rdkit",
    "pillow",
    "transformers",
)


def provenance(
    config: Config, command: str, launcher: Sequence[str], hashes: dict[str, str], device: torch.device
) -> dict[str, Any]:
    return {
        "command": command,
        "working_folder": str(Path.cwd()),
        "versions": versions(),
        "code": _own_code() | _user_code(config),
        "git": _git_state(Path.cwd()),
        "hardware": hardware(device),
        "threads": config.threads,
        "launcher": list(launcher),
    } | hashes


@cache
def versions() -> dict[str, str]:
    found = {"graphtrain": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def hardware(device: torch.device) -> dict[str, Any]:
    cpu = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{cpu} ({torch.backends.cpu.get_cpu_capability()})",
        "cores": available_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


@cache
def _own_code() -> dict[str, str]:
    return {"graphtrain": source_digest(Path(__file__).parents[1])}


def _user_code(config: Config) -> dict[str, str]:
    if not config.model.runs_user_code:
        return {}
    module = sys.modules.get(import_class(config.model.name, "model").__module__)
    file = getattr(module, "__file__", None)
    return {config.model.name: file_digest(Path(file))} if file and Path(file).is_file() else {}


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, subprocess.SubprocessError):
        return None


def differences(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    found = []
    if recorded["data_hash"] != current["data_hash"]:
        found.append("data: its content has changed")
    elif recorded.get("image_hash") != current.get("image_hash"):
        found.append("data: its images have changed")
    elif recorded["split_hash"] != current["split_hash"]:
        found.append("data: its split has changed")
    found += [
        f"code: {name} has changed" for name, digest in recorded["code"].items() if current["code"].get(name) != digest
    ]
    for section, names in (("versions", recorded["versions"]), ("hardware", ("system", "cpu", "gpu"))):
        before, now = recorded[section], current[section]
        found += [
            f"{section}: {name} was {before[name]}, is {now.get(name)}"
            for name in names
            if before[name] != now.get(name)
        ]
    return found
