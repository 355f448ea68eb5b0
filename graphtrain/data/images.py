"""An image for each graph, read from its file whenever a batch needs it."""

import hashlib
import io
import os
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from PIL import Image, ImageOps

from graphtrain.data.cells import is_blank
from graphtrain.data.chunks import FOLDER, IMAGE_HASH, PROBLEM, WHERE
from graphtrain.errors import InputError
from graphtrain.events import progress
from graphtrain.models.pretrained import Backbone, load_image_settings
from graphtrain.schema import ImageSpec

DEFAULT_SIZE = 64
# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")


class Unreadable(Exception):
    """Why a file is no image."""


@dataclass(frozen=True)
class ImageInput:
    column: str
    size: int
    # Of red, green and blue, on a scale from 0 to 1.
    mean: list[float]
    deviation: list[float]
    backbone: Backbone | None = None

    @classmethod
    def of(cls, column: str, spec: ImageSpec) -> Self:
        if spec.encoder is None:
            return cls(column, spec.size or DEFAULT_SIZE, [0.5] * 3, [0.25] * 3)
        backbone = Backbone.named(spec.encoder, "image.encoder", spec.finetune)
        size, mean, deviation = load_image_settings(backbone)
        return cls(column, spec.size or size, mean, deviation, backbone)

    def arrays(self, files: Iterable[tuple[str | None, str]]) -> dict[str, np.ndarray]:
        """`files` has a path, or None for no image, and the row that names it."""
        files = list(files)
        images = np.zeros((len(files), 3, self.size, self.size), dtype=np.float32)
        for i, (path, where) in enumerate(files):
            if path is not None:
                try:
                    pixels = _pixels(_content(path), self.size)
                except Unreadable as reason:
                    raise InputError(f"The image {path} of {where} could be read at first, but now {reason}.") from None
                images[i] = ((pixels - self.mean) / self.deviation).transpose(2, 0, 1)
        return {"image": images, "has_image": np.array([path is not None for path, _ in files])}


def image_files(table: pl.DataFrame, column: str) -> pl.DataFrame:
    """The path of each row's image, or null, and the row's place."""
    folders = table[FOLDER] if FOLDER in table.columns else [""] * table.height
    paths = [
        None if blank else str(Path(folder or "", name.replace("\\", "/")))
        for folder, name, blank in zip(
            folders, table[column], is_blank(table[column]) | (table[column] == "nan"), strict=True
        )
    ]
    return pl.DataFrame([pl.Series("path", paths, dtype=pl.String), table[WHERE]])


def with_images_checked(table: pl.DataFrame, column: str) -> pl.DataFrame:
    """With a hash of each image, and a problem where one cannot be read. Now, and not in some epoch."""
    problems, hashes = table[PROBLEM].to_list(), [0] * table.height
    for row, path in enumerate(image_files(table, column)["path"]):
        if row % 100 == 0:
            progress("Checking images", row, table.height)
        if path is not None and problems[row] is None:
            try:
                _pixels(content := _content(path), 1)
                hashes[row] = int.from_bytes(hashlib.sha256(content).digest()[:8])
            except Unreadable as reason:
                problems[row] = f"its image {path} cannot be read: {reason}"
    return table.with_columns(
        pl.Series(PROBLEM, problems, dtype=pl.String), pl.Series(IMAGE_HASH, hashes, dtype=pl.UInt64)
    )


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.UnidentifiedImageError:
        raise Unreadable(f"it is none of {', '.join(_FORMATS)}") from None
    except KeyError:
        raise Unreadable("there is no such file") from None
    except (OSError, ValueError, SyntaxError, EOFError, zipfile.BadZipFile, Image.DecompressionBombError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


@lru_cache(maxsize=2)
def _archive(path: Path, modified: int, process: int) -> zipfile.ZipFile:
    """One for each process, since forked workers would share a position in the file."""
    return zipfile.ZipFile(path)


def _content(name: str) -> bytes:
    path = Path(name)
    with _reading():
        if path.is_file():
            return path.read_bytes()
        path = Path(os.path.normpath(path))
        for parent in path.parents:
            if parent.suffix.lower() == ".zip" and parent.is_file():
                return _archive(parent, parent.stat().st_mtime_ns, os.getpid()).read(
                    path.relative_to(parent).as_posix()
                )
    raise Unreadable("there is no such file")


def _pixels(content: bytes, size: int) -> np.ndarray:
    """[size, size, 3] from 0 to 1: upright, stretched to a square, and white where it is transparent."""
    with _reading():
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # A JPEG can be decoded at a fraction of its size.
        image.draft(None, (2 * size, 2 * size))
        image = ImageOps.exif_transpose(image)
        if image.mode[0] in "IF":
            grey = Image.fromarray(_in_unit_range(np.asarray(image))).resize((size, size), Image.Resampling.BILINEAR)
            return np.repeat(np.asarray(grey)[:, :, None], 3, axis=2)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)) / np.float32(255)


def _in_unit_range(deep: np.ndarray) -> np.ndarray:
    """Pillow's own conversion would clip 16-bit values at 255."""
    if not np.isfinite(deep).all():
        raise Unreadable("it has NaN or infinite pixels")
    values = deep.astype(np.float32) / (1 if deep.dtype.kind == "f" else 65535)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return (values - low) / (high - low)
