import contextlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from graphtrain import cli

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests change the working folder, so a relative data root must be settled now.
if os.environ.get("GRAPHTRAIN_DATA"):
    os.environ["GRAPHTRAIN_DATA"] = str(Path(os.environ["GRAPHTRAIN_DATA"]).absolute())


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("GRAPHTRAIN_CACHE", str(folder))
        # Test processes run side by side, a core each.
        patch.setenv("LOKY_MAX_CPU_COUNT", "1")
        torch.set_num_threads(1)
        yield folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data_root():
    root = os.environ.get("GRAPHTRAIN_DATA")
    if not root or not Path(root, "MUTAG").is_dir():
        pytest.skip("GRAPHTRAIN_DATA does not name a folder with the real data sets")
    return Path(root)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def command():
    """Run the command line in this process, and check its exit status."""

    def run(*arguments, status=0):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            outcome = Outcome(cli.main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue())
        assert outcome.status == status, outcome.err
        assert "Traceback" not in outcome.err
        return outcome

    return run
