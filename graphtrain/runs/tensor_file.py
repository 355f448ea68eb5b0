"""Tensors and JSON in one safetensors file, with a format version and a checksum. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from graphtrain.errors import InputError
from graphtrain.files import atomic, check_format


def write_tensors(path: Path, tensors: Mapping[str, Tensor], content: dict[str, Any]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    text = json.dumps(content)
    # One entry, since safetensors writes several in random order.
    metadata = {"graphtrain": f'{{"sha256": "{_checksum(copies, text)}", "content": {text}}}'}
    with atomic(path) as staged:
        staged.write_bytes(safetensors.torch.save(copies, metadata))


def read_tensors(path: Path, newest_format: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            wrapper = json.loads((file.metadata() or {})["graphtrain"])
            content = wrapper["content"]
            check_format(content.get("format"), newest_format, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            is_intact = wrapper["sha256"] == _checksum(tensors, json.dumps(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or graphtrain did not write it ({error}).") from error
    if not is_intact:
        raise InputError(f"{path} is damaged: its content does not match its checksum.")
    return tensors, content


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
