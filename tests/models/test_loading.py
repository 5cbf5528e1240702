import argparse
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import kit

CODE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
        self.head = nn.Linear(5, classes)

    def forward(self, x):
        return self.head(self.body(x))
"""
X = torch.arange(8.0).view(2, 4)


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my net.py").write_text(CODE)
    space = {}
    exec(CODE, space)
    torch.manual_seed(7)
    return space["Net"]().half().float().eval()  # so that half precision loses nothing


def prefixed(prefix, model):
    return {prefix + name: weight for name, weight in model.state_dict().items()}


def zeroed(model):
    return {name: weight * 0 for name, weight in model.state_dict().items()}


CHECKPOINTS = {
    "bare": lambda m: m.state_dict(),
    "model": lambda m: {"epoch": 3, "model": m.state_dict(), "best": np.float64(0.5)},
    "ema": lambda m: {"model": zeroed(m), "ema": m.state_dict()},
    "no ema yet": lambda m: {"ema": None, "model_state_dict": m.state_dict()},
    "parallel and compiled": lambda m: prefixed("module._orig_mod.", m),
    "lightning": lambda m: {
        "state_dict": prefixed("net.", m) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": argparse.Namespace(lr=0.1),
    },
    "half": lambda m: {name: weight.half() for name, weight in m.state_dict().items()},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_as_people_save_them(trained, form):
    torch.save(CHECKPOINTS[form](trained), "w.ckpt")
    assert torch.equal(kit.load_model("my net.py:Net", weights="w.ckpt")(X), trained(X))


def test_safetensors_and_a_checkpoint_from_a_gpu(trained, monkeypatch):
    save_file(trained.state_dict(), "w.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(trained.state_dict(), "gpu.pt")
    for file in ("w.safetensors", "gpu.pt"):
        assert torch.equal(kit.load_model("my net.py", weights=file)(X), trained(X))


def test_code_with_arguments_warns_of_random_weights(trained):
    with pytest.warns(UserWarning, match="random"):
        assert kit.load_model("my net.py:Net(classes=9)").head.out_features == 9
        assert kit.load_model("torch.nn:Linear(2)", out_features=6).weight.shape == (6, 2)


def test_an_export_says_when_weights_are_untrained(tmp_path):
    model = kit.load_model("gallery:mlp")
    assert "No trained weights" in str(kit.export(model, path=tmp_path / "a.onnx", opset=17))
    model.out.bias.data += 1
    assert "No trained weights" not in str(kit.export(model, path=tmp_path / "a.onnx", opset=17))


@pytest.mark.parametrize("form", ["script", "pt2"])
def test_programs_load_and_export(trained, form):
    if form == "script":
        torch.jit._trace.trace(trained, X).save("m.pt")
    else:
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(trained, (X,), dynamic_shapes=shapes), "m.pt2")
    model = kit.load_model("m.pt" if form == "script" else "m.pt2")
    torch.testing.assert_close(model(X), trained(X))
    assert kit.export(model).ok


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_pickle_runs_only_with_trust(trained, tmp_path):
    torch.save({"model": nn.Linear(2, 2), "extra": Touch()}, "whole.pt")
    for call in ({"source": "whole.pt"}, {"source": "my net.py:Net", "weights": "whole.pt"}):
        with pytest.raises(kit.KitError, match="trust=True"):
            kit.load_model(**call)
    assert not (tmp_path / "ran").exists()
    assert isinstance(kit.load_model("whole.pt", trust=True), nn.Linear)


def test_a_yolo_style_pickle_finds_its_repository(tmp_path, monkeypatch):
    repository = tmp_path / "repo"
    (repository / "yolo_models").mkdir(parents=True)
    (repository / "runs/train").mkdir(parents=True)
    (repository / "yolo_models/yolo.py").write_text(CODE)
    save = "import torch, yolo_models.yolo as y; torch.save({'model': y.Net(2).half(), "
    save += "'ema': y.Net(7).half()}, 'runs/train/best.pt')"
    subprocess.run([sys.executable, "-c", save], cwd=repository, check=True)
    (tmp_path / "moved.pt").write_bytes((repository / "runs/train/best.pt").read_bytes())
    with pytest.raises(kit.KitError, match=r"yolo_models.*repository="):
        kit.load_model(tmp_path / "moved.pt", trust=True)
    for where in (
        {"source": repository / "runs/train/best.pt"},
        {"source": tmp_path / "moved.pt", "repository": repository},
    ):
        assert kit.load_model(**where, trust=True)(X).shape == (2, 7)
        del sys.modules["yolo_models"], sys.modules["yolo_models.yolo"]


def test_each_dead_end_names_the_next_step(trained, tmp_path):
    def message(source, **options):
        with pytest.raises(kit.KitError) as caught:
            kit.load_model(source, **options)
        return str(caught.value)

    torch.save(trained.state_dict(), "w.pt")
    torch.save(prefixed("student.", trained) | prefixed("teacher.", trained), "two.pt")
    torch.save({k: v for k, v in trained.state_dict().items() if "head" not in k}, "part.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:500])
    (tmp_path / "page.pt").write_text("<html>")
    assert "no architecture" in message("w.pt")
    assert "3x5 in the file and 9x5 in the model" in message("my net.py:Net(9)", weights="w.pt")
    assert "missing from the file: head.weight" in message("my net.py:Net", weights="part.pt")
    assert "prefix='student.'" in message("my net.py:Net", weights="two.pt")
    assert torch.equal(
        kit.load_model("my net.py", weights="two.pt", prefix="teacher")(X), trained(X)
    )
    assert "Did you mean Net" in message("my net.py:Nett")
    assert "constructor arguments" in message("torch.nn:Linear")
    assert "cut short" in message("cut.pt")
    assert "web page" in message("page.pt")
