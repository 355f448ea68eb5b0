from pathlib import Path

import pytest
import yaml
from samples import write_files

from graphtrain.config import Composer, expand_sweep
from graphtrain.presets import GROUPS, choices
from graphtrain.schema import keys

NEEDED = {"group": ["split.column=c"], "column": ["split.column=c"], "file": ["split.path=p"]}


@pytest.mark.parametrize("group", GROUPS)
def test_every_file_in_conf_composes_and_changes_something(group):
    configs = [
        Composer().compose([f"{group}={name}", *NEEDED.get(name, [])]).model_dump_json()
        for name in choices(group)
        if name != "sum"
    ]
    assert len(set(configs)) == len(configs) > 1


def test_the_defaults_are_the_promised_ones(command):
    config = yaml.safe_load(command("train", "--cfg", "job").out)
    assert [config[key] for key in ("batch_size", "epochs", "patience", "lr", "seed", "optimizer")] == [
        32,
        100,
        30,
        0.01,
        0,
        "adam",
    ]
    assert [config["model"][key] for key in ("layer", "hidden", "layers", "dropout", "norm", "residual")] == [
        "gcn",
        64,
        2,
        0,
        "none",
        False,
    ]
    assert (config["dataset"]["name"], config["pool"]["name"], Composer().compose(["pool=sum"]).pool.name) == (
        "digits",
        "mean",
        "add",
    )


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("model.hiden=3", "Did you mean 'model.hidden'"),
        ("+model.hiden=3", "Did you mean 'model.hidden'"),
        ("++batchsize=3", "Did you mean 'batch_size'"),
        ("hidden=3", "Did you mean 'model.hidden'"),
        ("modle.hidden=3", "Did you mean 'model.hidden'"),
        ("model=gnc", "Did you mean 'gcn'"),
        ("pool=maen", "Did you mean 'mean'"),
        ("eval.mode=ful", "Did you mean 'full'"),
        ("batch_size=abc", "whole number from 1 up"),
        ("batch_size=0", "whole number from 1 up"),
        ("epochs=1.5", "valid integer"),
        ("epochs=true", "valid integer"),
        ("lr=-1", "greater than 0"),
        ("lr=nan", "finite"),
        ("model.dropout=1", "less than 1"),
        ("batch_size=16,32", "Add -m"),
        ("split=group", "needs split.column"),
        ("split.path=x", "split=file"),
        ("gcn", "KEY=VALUE"),
        ("lr=(", "Cannot understand"),
        ("hydra.run.dir=x", "out=PATH"),
        ("device=gpu", "Did you mean 'cuda'"),
        ("dataset=tu", "dataset.name=NAME"),
        ("dataset.ignore=[colour]", "which the data lacks"),
    ],
)
def test_a_wrong_setting_is_refused_with_advice(command, setting, advice):
    assert advice in command("train", setting, status=2).err
    assert not Path("outputs").exists()


@pytest.mark.parametrize("text", ["a,b=é (1) [x].csv", "1e3", "007", "${oc.env:HOME}", "???", "no"])
def test_paths_and_names_are_never_interpreted(text):
    config = Composer().compose([f"dataset.path={text}", f"dataset.label={text}", f"dataset.positive='{text}'"])
    assert (config.dataset.path, config.dataset.label, config.dataset.positive) == (
        str(Path(text).absolute()),
        [text],
        text,
    )


def test_a_sweep_splits_values_but_not_an_existing_path():
    Path("a,b.csv").touch()
    swept, jobs = expand_sweep(["dataset.path=a,b.csv", "dataset.label=[p,q],r", "seed=range(2)"])
    assert swept == ["dataset.label", "seed"]
    assert [(c.dataset.label, c.seed) for c in map(Composer().compose, jobs)] == [
        (["p", "q"], 0),
        (["p", "q"], 1),
        (["r"], 0),
        (["r"], 1),
    ]


def test_a_users_folder_adds_files_and_cannot_shadow_ours(command):
    write_files("my", {"exp.yaml": "defaults: [config, _self_]\nepochs: 7\n"})
    assert Composer(Path("my"), "exp").compose([]).epochs == 7
    write_files("my", {"model/gcn.yaml": "hidden: 3\n"})
    assert "built-in names" in command("train", "--config-dir", "my", status=2).err


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert [key for key in keys() if f"`{key}`" not in manual and key not in ("pool.name", "split.method")] == []
