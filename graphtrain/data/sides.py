"""The texts and images of a data set. One index picks a graph and both, so they cannot part."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.chunks import IMAGE_HASH, find_column, user_columns
from graphtrain.data.encoder import Tally
from graphtrain.data.images import ImageInput, image_files
from graphtrain.data.texts import TextInput
from graphtrain.files import json_digest


class SideInputs:
    def __init__(self, table: pl.DataFrame, text: TextInput | None, image: ImageInput | None, tally: Tally) -> None:
        self.inputs: dict[str, TextInput | ImageInput] = {}
        self.cells: dict[str, list[Any]] = {}
        # What a frozen encoder makes of each cell, which then stands in for the cell.
        self.embeddings: dict[str, np.ndarray] = {}
        # Where those are kept. None for data that is read once.
        self.cache: Path | None = None
        self._table = table
        if text:
            texts = table[find_column(text.column, user_columns(table), "dataset.text")]
            self.inputs["text"], self.cells["text"] = text, texts.to_list()
            for tokens, is_cut in map(text.tokens, texts):
                tally["masked", text.column] += not tokens
                tally["cut", f"{text.column}, at {text.max_tokens} tokens"] += is_cut
        if image:
            files = image_files(table, find_column(image.column, user_columns(table), "dataset.image"))
            self.inputs["image"], self.cells["image"] = image, files.rows()
            tally["masked", image.column] += files["path"].null_count()

    def raw(self, name: str, indices: np.ndarray) -> dict[str, np.ndarray]:
        return self.inputs[name].arrays([self.cells[name][i] for i in indices])

    def arrays(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for name in self.inputs:
            is_cached = name in self.embeddings
            found |= {f"{name}_embedding": self.embeddings[name][indices]} if is_cached else self.raw(name, indices)
        return found

    def digest(self, name: str) -> str:
        """Covers all that an encoder is shown."""
        content = self._table[IMAGE_HASH].to_list() if name == "image" else self.cells[name]
        return json_digest([asdict(self.inputs[name]), content])
