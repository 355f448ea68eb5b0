import pytest
import torch
from torch_geometric.nn import GATConv, SAGEConv

from graphtrain.commands import doctor
from graphtrain.presets import choices

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def failures(report):
    return {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}


def test_a_sound_installation_passes_every_layer_and_pool(command):
    report = command("doctor", "--json", "--soak", "30").json
    names = {check["name"] for check in report["checks"]}
    assert report["ok"]
    assert {f"layer {name}" for name in choices("model")} | {
        f"pool {name}" for name in choices("pool") if name != "sum"
    } <= names
    assert {"chain RGCNConv, GATConv, GraphConv, Linear", "soak of 30 steps"} <= names


def test_a_wrong_gradient_and_a_crash_are_caught(command, monkeypatch):
    def wrong_backward(self, x, *rest, forward=SAGEConv.forward, **inputs):
        out = forward(self, x, *rest, **inputs)
        return 2 * out - out.detach() if x.dtype == torch.float32 else out

    def crash(*arguments, **inputs):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(SAGEConv, "forward", wrong_backward)
    monkeypatch.setattr(GATConv, "forward", crash)
    found = failures(command("doctor", "device=cpu", "--json", status=1).json)
    assert set(found) == {"layer sage", "layer gat", "chain RGCNConv, GATConv, GraphConv, Linear"}
    assert "no kernel image is available. Reinstall" in found["layer gat"]


def test_a_leak_is_caught():
    kept, chain = [], doctor.Chain()
    chain.register_forward_hook(lambda *_: kept.append(torch.ones(2**21)))
    check = doctor.soak(chain, torch.device("cpu"), 30)
    assert not check.ok
    assert "leak" in check.detail


@no_gpu
def test_without_a_gpu(command):
    assert "there is no GPU" in command("doctor").out
    for verb in ("doctor", "train"):
        assert "needs a GPU" in command(verb, "device=cuda", status=2).err


@no_gpu
def test_a_cpu_build_on_a_machine_with_a_gpu(command, tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: Test'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "CPU build" in failures(command("doctor", "--json", status=1).json)["GPU"]
