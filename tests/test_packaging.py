"""What a fresh process and an installed copy do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import read_json

ROOT = Path(__file__).parents[1]


def run(*arguments, **environment):
    done = subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, env=os.environ | environment, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("flag", "words"), [("--help", ["predict", "gcn", "mean"]), ("--version", ["graphtrain 0."])])
def test_help_and_version_import_nothing_heavy(flag, words):
    done = run(sys.executable, "-X", "importtime", ROOT / "train.py", flag)
    assert all(word in done.stdout for word in words)
    assert not any(name in done.stderr for name in ("torch", "numpy", "hydra", "pydantic"))


def test_prediction_starts_without_lightning():
    run(sys.executable, "-c", "import sys, graphtrain; graphtrain.load; assert 'lightning' not in sys.modules")


def install(source, tmp_path):
    """The environment in which the installed copy is found."""
    copy, temp = tmp_path / "copy", tmp_path / "temp"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__", "tests"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy)
        (target,) = Path("dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test"],
        ):
            run("git", "-C", copy, *step)
        target = f"git+{copy.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        "site",
        target,
    )
    shutil.rmtree(copy)
    temp.mkdir()
    installed = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(temp)}
    assert run(
        sys.executable, "-c", "import graphtrain.presets as p; print(p.conf_folder())", **installed
    ).stdout.startswith(str(tmp_path))
    return installed


def test_a_copy_installed_from_git_has_its_presets(tmp_path):
    installed = install("git", tmp_path)
    assert (
        "layer: gin" in run(tmp_path / "site/bin/graphtrain", "train", "model=gin", "--cfg", "job", **installed).stdout
    )


def test_a_wheel_trains_quietly_outside_the_checkout(tmp_path):
    installed = install("wheel", tmp_path)
    done = run(tmp_path / "site/bin/graphtrain", "train", "epochs=1", "engine=reference", "out=run", **installed)
    assert read_json("run/status.json")["state"] == "finished"
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == [
        "Data",
        "Label",
        "Node features",
        "Split",
        "Model",
        "Engine",
    ]
    assert not list((tmp_path / "temp").rglob("*.py"))
