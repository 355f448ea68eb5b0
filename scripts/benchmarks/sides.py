"""Generated graphs whose label needs a text or an image too."""

import json
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image, ImageDraw

from benchmarks.processes import measure

_FILLERS = ["the", "sample", "was", "kept", "in", "a", "jar", "on", "day", "three", "and", "then", "weighed", "twice"]
_CLUES = (("cold", "frozen", "chilled"), ("hot", "warm", "heated"))


def write_side_tables(folder: Path, count: int, seed: int = 0) -> Path:
    """The label is whether the graph is a star, XOR whether the text is of heat and the image shows a cross."""
    random = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    graphs, edges = [], []
    for i, (is_star, side) in enumerate(random.integers(2, size=(count, 2)).tolist()):
        nodes = int(random.integers(5, 12))
        edges += [(i, 0 if is_star else k, (k + 1) % nodes) for k in range(nodes - is_star)]
        words = list(random.choice(_FILLERS, random.integers(2, 15)))
        words.insert(int(random.integers(len(words))), random.choice(_CLUES[side]))
        _picture(side, random).save(folder / f"images/{i}.png")
        graphs.append((i, is_star ^ side, " ".join(words), f"images/{i}.png"))
    pl.DataFrame(graphs, ["graph_id", "label", "note", "photo"], orient="row").write_csv(folder / "graphs.csv")
    pl.DataFrame(edges, ["graph_id", "source", "target"], orient="row").write_csv(folder / "edges.csv")
    return folder


def _picture(is_cross: int, random: np.random.Generator) -> Image.Image:
    """A cross or a disc, in any place and dark colour, at any size and in any colour mode."""
    width, height = random.integers(48, 160, size=2).tolist()
    image = Image.new("RGB", (width, height), tuple(random.integers(180, 256, size=3).tolist()))
    (x, y), reach = random.uniform(0.3, 0.7, size=2), random.uniform(0.18, 0.3)
    left, top, right, bottom = (x - reach) * width, (y - reach) * height, (x + reach) * width, (y + reach) * height
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(100, size=3).tolist())
    if is_cross:
        pen.line((left, top, right, bottom), colour, width // 16)
        pen.line((left, bottom, right, top), colour, width // 16)
    else:
        pen.ellipse((left, top, right, bottom), colour)
    return image.convert(str(random.choice(["RGB", "RGBA", "L", "P"])))


def main(only: str) -> None:
    """accuracy with and without a text or an image, and memory from 1,000 to 10,000 images"""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = {count: write_side_tables(folder / str(count), count) for count in (1_000, 10_000)}
        pretrained = "dataset.text=note text.encoder=sentence-transformers/all-MiniLM-L6-v2"
        rows = {
            "graph alone": (1_000, ""),
            "text": (1_000, "dataset.text=note"),
            "text, frozen MiniLM": (1_000, pretrained),
            "text, fine-tuned MiniLM": (1_000, f"{pretrained} text.finetune=true epochs=5"),
            "image": (1_000, "dataset.image=photo"),
            "memory, 1,000 images": (1_000, "dataset.image=photo epochs=2"),
            "memory, 10,000 images": (10_000, "dataset.image=photo epochs=2"),
        }
        for i, (title, (count, settings)) in enumerate(rows.items()):
            if only in title:
                run = folder / f"run_{i}"
                shared = [f"dataset.path={data[count]}", "device=cpu", "epochs=20", f"out={run}"]
                cost = measure("-m", "graphtrain", "train", *shared, *settings.split(), cache=folder / "cache")
                accuracy = json.loads((run / "metrics.json").read_text())["test"]["accuracy"]
                print(f"{title}: accuracy {accuracy:.3f}, {cost.seconds:.0f} s, {cost.resident_mb:.0f} MB", flush=True)
