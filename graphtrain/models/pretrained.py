"""Hugging Face encoders. The model file holds their config and weights, so only training needs the hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from graphtrain.errors import InputError, import_extra


@contextmanager
def _transformers(name: str, remedy: str) -> Iterator[Any]:
    """The library, without its notes, its progress bars and its tracebacks."""
    library = import_extra("transformers", "hf", "A pretrained encoder")
    notes = library.utils.logging
    level, had_bars = notes.get_verbosity(), notes.is_progress_bar_enabled()
    notes.set_verbosity_error()
    notes.disable_progress_bar()
    try:
        yield library
    except (OSError, ValueError, ImportError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot use the pretrained model {name}: {cause}. {remedy}") from error
    finally:
        notes.set_verbosity(level)
        if had_bars:
            notes.enable_progress_bar()


_CHECK_NAME = "Name an encoder with safetensors weights, on the Hugging Face hub or in a folder."


@dataclass(frozen=True)
class Backbone:
    name: str
    config: dict[str, Any]
    width: int
    finetune: bool

    @classmethod
    def named(cls, name: str, key: str, finetune: bool) -> Self:
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise InputError(f"{key}={name} is not a folder. {_CHECK_NAME}")
        with _transformers(f"{key}={name}", _CHECK_NAME) as library:
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
            values = json.loads(config.to_json_string(use_diff=False))
        kind = key.partition(".")[0]
        if ("vocab_size" in values) != (kind == "text"):
            raise InputError(f"{key} needs a model of {kind}s, and {name} is none.")
        # The names of its classes say nothing of the encoder.
        return cls(name, {k: v for k, v in values.items() if k not in ("id2label", "label2id")}, width, finetune)


def load_tokenizer(backbone: Backbone) -> tuple[str, int]:
    """The tokenizer as JSON, and the most tokens that the model takes."""
    with _transformers(backbone.name, "It needs a tokenizer that the tokenizers library can load.") as library:
        tokenizer = library.AutoTokenizer.from_pretrained(backbone.name, trust_remote_code=False)
        limit = min(tokenizer.model_max_length, backbone.config.get("max_position_embeddings") or 10**9)
        return tokenizer.backend_tokenizer.to_str(), int(limit)


def load_image_settings(backbone: Backbone) -> tuple[int, list[float], list[float]]:
    """The size, mean and deviation that it was trained with. Its own processor would need torchvision."""
    with _transformers(
        backbone.name, "It needs a preprocessor_config.json with a size, a mean and a deviation."
    ) as library:
        settings = json.loads(Path(library.utils.cached_file(backbone.name, "preprocessor_config.json")).read_bytes())
        size = settings.get("crop_size") or settings["size"]
        return min(size.values()) if isinstance(size, dict) else size, settings["image_mean"], settings["image_std"]


def _without_code(config: Any) -> Any:
    """A model file may be someone else's, and these keys can name code to download."""
    if not isinstance(config, dict):
        return config
    return {
        key: _without_code(value)
        for key, value in config.items()
        if not key.startswith("_")
        and not any(word in key for word in ("implementation", "auto_map", "kernels", "quantization"))
    }


class Pretrained(nn.Module):
    """The mean of a model's last states. It is built with random weights."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.width = backbone, backbone.width
        with _transformers(backbone.name, "Install a version of transformers that knows it.") as library:
            config = library.AutoConfig.for_model(**_without_code(backbone.config))
            self.model = _encoder_of(library.AutoModel.from_config(config, trust_remote_code=False)).float()
        self.model.requires_grad_(backbone.finetune)

    def fetch_weights(self) -> None:
        name = self.backbone.name
        with _transformers(name, _CHECK_NAME) as library:
            model = library.AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
            self.model.load_state_dict(_encoder_of(model).state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.backbone.finetune)
        # Small batches would wreck the statistics that it came with.
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            states = self.model(pixel_values=values).last_hidden_state
            return states.mean(dim=(2, 3) if states.ndim == 4 else 1)
        states = self.model(input_ids=values, attention_mask=mask.long()).last_hidden_state
        return (states * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def _encoder_of(model: Any) -> Any:
    return model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model


def weights_digest(encoder: Pretrained) -> str:
    digest = hashlib.sha256()
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def pretrained_parts(network: nn.Module) -> dict[str, Pretrained]:
    return {name: module for name, module in network.named_modules() if isinstance(module, Pretrained)}


def changing_state(network: nn.Module) -> dict[str, Tensor]:
    """The state without frozen encoders, which would make each checkpoint hundreds of times larger."""
    frozen = _frozen_prefixes(network)
    return {name: tensor for name, tensor in network.state_dict().items() if not name.startswith(frozen)}


def load_changing_state(network: nn.Module, state: dict[str, torch.Tensor]) -> None:
    frozen = _frozen_prefixes(network)
    network.load_state_dict(
        {name: value for name, value in network.state_dict().items() if name.startswith(frozen)} | state
    )


def _frozen_prefixes(network: nn.Module) -> tuple[str, ...]:
    return tuple(f"{name}." for name, part in pretrained_parts(network).items() if not part.backbone.finetune)
