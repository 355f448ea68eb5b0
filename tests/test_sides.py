"""A text or an image with each graph."""

import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from benchmarks.sides import write_side_tables
from PIL import Image
from samples import probabilities, read_json, read_rows, rings_and_stars, run_of, write_jsonl

import graphtrain
from graphtrain.data.batching import PackedLoader, in_batches
from graphtrain.data.images import ImageInput
from graphtrain.data.texts import TextInput
from graphtrain.engines import embeddings
from graphtrain.errors import InputError
from graphtrain.models.pretrained import Pretrained
from graphtrain.runs.checkpoint import Checkpoint, load_checkpoint
from graphtrain.runs.model_file import load_model
from graphtrain.schema import ImageSpec, TextSpec

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_side_tables(tmp_path_factory.mktemp("sides") / "data", 400)


@pytest.fixture
def small():
    """With an empty text and an empty image."""
    folder = write_side_tables(Path("small").absolute(), 30)
    table = pl.read_csv(folder / "graphs.csv")
    table[4, "note"], table[5, "photo"] = None, None
    table.write_csv(folder / "graphs.csv")
    return folder


def assert_close(path, expected):
    found = probabilities(path)
    assert np.array([found[graph] for graph in expected]) == pytest.approx(np.array([*expected.values()]), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [
        ([], 0.35, 0.65),
        (["dataset.text=note"], 0.95, 1),
        (["dataset.text=note", "batch_size=2", "lr=0.001", "epochs=3"], 0.95, 1),
        (["dataset.image=photo", "image.size=32"], 0.95, 1),
    ],
    ids=["graph", "text", "text in twos", "image"],
)
def test_a_label_that_needs_both_inputs_is_learned_only_from_both(command, data, settings, low, high):
    command("train", f"dataset.path={data}", "epochs=10", *settings, "split.test=0.25", "engine=reference", "out=run")
    assert low <= read_json("run/metrics.json")["test"]["accuracy"] <= high


def test_predictions_depend_on_neither_batch_size_nor_column_names_nor_a_zip(command, small):
    notes = command(
        "train", f"dataset.path={small}", "dataset.text=note", "dataset.image=photo", "epochs=1", "out=run"
    ).err
    assert "masked: 1 cell of note, 1 cell of photo" in notes
    command("predict", "run/model.safetensors", small, "--out", "all.csv", "eval.mode=full")
    expected = probabilities("all.csv")
    assert_close("all.csv", probabilities("run/predictions.csv"))
    pl.read_csv(small / "graphs.csv").rename({"note": "a", "photo": "b"}).write_csv(small / "graphs.csv")
    assert "dataset.text" in command("predict", "run", small, "--out", "p.csv", status=2).err
    zipped = shutil.make_archive("zipped", "zip", ".", "small")
    for size in (1, 7):
        command("predict", "run", zipped, "--out", "p.csv", f"batch_size={size}", "dataset.text=a", "dataset.image=b")
        assert_close("p.csv", expected)


def test_graph_text_and_image_stay_in_step_under_shuffling_workers_and_skipped_rows():
    graphs = rings_and_stars(20)
    for i, graph in enumerate(graphs):
        Image.new("L", (9 + i, 5), 10 * i).save(f"{i}.png")
        graph.x = torch.eye(20)[i].expand(graph.num_nodes, 20)
    graphs[2].edge_index = torch.tensor([[0], [99]])
    Path("7.png").write_text("not an image")
    path = write_jsonl("g.jsonl", graphs, note=["word " * i for i in range(20)], photo=[f"{i}.png" for i in range(20)])
    run = run_of(path, dataset__text="note", dataset__image="photo", dataset__on_invalid="skip", image__size=16)
    met = []
    for batch in PackedLoader(run.graphs, in_batches(np.random.default_rng(0).permutation(18), 4), num_workers=2):
        numbers = batch.x[batch.ptr[:-1]].argmax(1)
        assert torch.equal(batch.attention_mask.sum(1), numbers)
        assert batch.input_ids.shape == (len(numbers), max(numbers.max(), 1))
        torch.testing.assert_close((batch.image.mean((1, 2, 3)) / 4 + 0.5) * 25.5, numbers.float(), atol=1e-3, rtol=0)
        met += numbers.tolist()
    assert sorted(met) == sorted(set(range(20)) - {2, 7})


def test_words_come_from_training_texts_and_truncation_is_counted(caplog):
    text = TextInput.fit("note", ["Red fox, red", "a RED fox", None, "once"], TextSpec(max_tokens=3))
    assert text.words == ["red", "fox"]
    assert text.arrays(["fox den", " ", "red red red red"])["input_ids"].tolist() == [[3, 1, 0], [0, 0, 0], [2, 2, 2]]
    assert len(text.tokens("図書館")[0]) == 3
    path = write_jsonl("g.jsonl", rings_and_stars(6), note=["so " * i for i in range(6)])
    run_of(path, dataset__text="note", text__max_tokens=3)
    assert "2 cells of note, at 3 tokens" in caplog.text


@pytest.mark.parametrize(
    ("mode", "colour", "ending", "expected"),
    [
        ("RGB", (255, 0, 51), "png", (1, 0, 0.2)),
        ("RGBA", (0, 0, 0, 0), "png", (1, 1, 1)),
        ("LA", (51, 255), "png", (0.2,) * 3),
        ("P", (255, 0, 51), "gif", (1, 0, 0.2)),
        ("1", 1, "bmp", (1, 1, 1)),
        ("CMYK", (0, 255, 255, 0), "jpg", (1, 0, 0)),
        ("I;16", 13107, "png", (0.2,) * 3),
        ("I;16B", 13107, "tiff", (0.2,) * 3),
        ("F", 0.2, "tiff", (0.2,) * 3),
    ],
)
def test_every_colour_mode_gives_its_colour(mode, colour, ending, expected):
    Image.new(mode, (300, 1), colour).save(f"a.{ending}")
    (pixels,) = ImageInput.of("photo", ImageSpec()).arrays([(f"a.{ending}", "row 1")])["image"]
    assert pixels / 4 + 0.5 == pytest.approx(np.broadcast_to(np.reshape(expected, (3, 1, 1)), (3, 64, 64)), abs=0.01)


@pytest.mark.parametrize("damage", ["missing", "truncated", "empty"])
def test_an_unreadable_image_names_its_row(command, small, damage):
    settings, file = (
        [f"dataset.path={small}", "dataset.image=photo", "image.size=16", "epochs=1"],
        small / "images/8.png",
    )
    command("train", *settings, "out=run")
    file.write_bytes(file.read_bytes()[: 200 * (damage == "truncated")])
    if damage == "missing":
        file.unlink()
    assert f"graphs.csv, row 10): its image {file} cannot be read" in command("train", *settings, status=2).err
    command("predict", "run", small, "--out", "p.csv")
    assert [row["id"] for row in read_rows("p.csv") if row["status"] != "ok"] == ["8"]


def test_a_changed_image_is_changed_data(command, small):
    command("train", f"dataset.path={small}", "dataset.image=photo", "image.size=16", "epochs=1", "out=run")
    assert "bit-identical" in command("reproduce", "run").out
    shutil.copy(small / "images/1.png", small / "images/2.png")
    assert "has changed" in command("evaluate", "run", status=2).err
    command("train", f"dataset.path={small}", "dataset.image=photo", "image.size=16", "epochs=1", "out=later")
    assert "images changed" in command("compare", "later", "run", status=2).err


def test_graphs_that_differ_only_in_their_texts_are_no_duplicates(command, data):
    assert "Conflicting labels" in command("inspect", f"dataset.path={data}").err
    assert "Conflicting labels" not in command("inspect", f"dataset.path={data}", "dataset.text=note").err


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Folders with small Hugging Face models of text and of images, so that these tests need no network."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("pretrained")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hot", "cold", "warm", "frozen", "the", "jar"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder / "text")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder / "text")
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    transformers.ResNetModel(resnet).save_pretrained(folder / "image")
    settings = '{"size": 32, "image_mean": [0.4, 0.4, 0.4], "image_std": [0.2, 0.2, 0.2]}'
    (folder / "image/preprocessor_config.json").write_text(settings)
    return folder


@pytest.mark.parametrize("finetune", [False, True])
def test_pretrained_encoders_travel_in_the_model_file(command, small, tiny, finetune, monkeypatch):
    shutil.copytree(tiny, "models")
    settings = [
        f"dataset.path={small}",
        "dataset.text=note",
        "dataset.image=photo",
        "epochs=2",
        "batch_size=8",
        "finetune_lr=1e-4",
    ]
    settings += [
        f"{side}.{key}" for side in ("text", "image") for key in (f"encoder=models/{side}", f"finetune={finetune}")
    ]
    embedded, embed = [], embeddings._embed
    monkeypatch.setattr(embeddings, "_embed", lambda side, *rest: embedded.append(side.name) or embed(side, *rest))
    command("train", *settings, "out=run")
    assert "bit-identical" in command("reproduce", "run").out
    assert embedded == ([] if finetune else ["text", "image"])
    assert (
        any(".encoder." in name for name in load_checkpoint(Path("run/checkpoints/last.safetensors")).weights)
        == finetune
    )

    for side in load_model(Path("run/model.safetensors"), False)[1].sides.values():
        original = Pretrained(side.encoder.backbone)
        original.fetch_weights()
        moved = max(
            (a - b).abs().max()
            for a, b in zip(original.state_dict().values(), side.encoder.state_dict().values(), strict=True)
        )
        # Adam moves a weight by about the rate in each of the six steps.
        assert 5e-5 < moved < 1e-3 if finetune else moved == 0
    shutil.rmtree("models")
    command("predict", "run/model.safetensors", small, "--out", "p.csv", "batch_size=1")
    assert_close("p.csv", probabilities("run/predictions.csv"))


def test_minilm_gives_the_embeddings_that_transformers_gives(small):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer, model = (
            transformers.AutoTokenizer.from_pretrained(MINILM),
            transformers.AutoModel.from_pretrained(MINILM),
        )
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    run = run_of(small, dataset__text="note", text__encoder=MINILM, epochs=1)
    run.fit(Checkpoint())
    cached = run.graphs.batch(np.arange(6)).text_embedding
    for found, text in zip(cached, run.data.table["note"], strict=False):
        expected = (
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) if text else torch.zeros(384)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_what_cannot_work_is_refused(small, tiny, monkeypatch):
    for changes, reason in (
        ({"dataset__text": "nots"}, "Did you mean 'note'"),
        ({"dataset__text": "label", "dataset__label": "label"}, "is the label"),
        ({"text__encoder": MINILM}, "needs dataset.text"),
        ({"dataset__text": "note", "text__finetune": True}, "need a pretrained model"),
        ({"dataset__image": "photo", "image__encoder": str(tiny / "text")}, "needs a model of images"),
        ({"dataset__text": "note", "text__encoder": str(tiny / "image")}, "needs a model of text"),
    ):
        with pytest.raises(InputError, match=reason):
            run_of(small, **changes)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install .*\[hf\]"):
        run_of(small, dataset__text="note", text__encoder=MINILM)


def test_objects_carry_texts_too():
    graphs = rings_and_stars(20)
    for graph in graphs:
        graph.note = "a star" if graph.y else "a ring"
    model = graphtrain.load(graphtrain.train(graphs, epochs=1, overrides={"dataset.text": "note"}).path)
    before, graphs[0].note = model.predict(graphs[0])["p_1"][0], "a star"
    assert model.predict(graphs[0])["p_1"][0] != before


def test_every_way_of_having_no_text_or_image_is_masked():
    graphs = rings_and_stars(20)
    Image.new("L", (3, 3)).save("a.png")
    for graph in graphs:
        graph.note, graph.photo = "half an emoji \ud83d", Path("a.png")
    model = graphtrain.load(
        graphtrain.train(graphs, epochs=1, overrides={"dataset.text": "note", "dataset.image": "photo"}).path
    )
    full, graph = model.predict(graphs[0])["p_1"][0], graphs[0]
    graph.note = graph.photo = float("nan")
    masked = model.predict(graph)["p_1"][0]
    graph.note = graph.photo = None
    with pytest.warns(UserWarning, match="in some or all of the input"):
        assert model.predict(graph)["p_1"][0] == masked != full
