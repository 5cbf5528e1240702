import copy
import io
import logging
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from toy_models import Wrapped, assert_file_gives

import kit
from kit.core import progress
from kit.core.datafiles import sample_photo
from kit.graph.provenance import module_of, source_of

BOTH = pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@BOTH
def test_the_file_is_whole_readable_and_right(path, exporter, capfd):
    model = kit.load_model("gallery:unet")
    dynamic = {"image": {0: "batch", 2: "height", 3: "width"}}
    steps = []
    with progress.reported_to(steps.append):
        result = kit.export(model, "1x3x32x32", path, dynamic=dynamic, exporter=exporter)
    assert result.ok
    assert capfd.readouterr() == ("", "")
    assert any("Exporting" in step for step in steps)
    assert list(path.parent.iterdir()) == [path]
    for axis in ("batch", "height", "width"):
        assert len({trial.sizes[axis] for trial in result.comparison.trials}) >= 3
    x = torch.randn(7, 3, 20, 44)
    assert_file_gives(path, [x], model(x))

    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert str(result.inputs[0]) == "image: batch x 3 x height x width, float32"
    assert (graph.output[0].name, result.outputs[0].shape[:2]) == ("output", ("batch", 2))
    shaped = {
        v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.HasField("shape")
    }
    assert {name for node in graph.node for name in node.output} <= shaped
    assert module_of(graph.node[-1]) == "head"
    content = path.read_bytes()
    for private in (
        Path(kit.__file__).parent,
        Path(torch.__file__).parent,
        path.parent,
        "kit_root",
    ):
        assert str(private).encode() not in content
    if exporter == "dynamo":
        assert source_of(graph.node[-1]).code == "return self.head(full)"


@pytest.mark.parametrize("name", ["cnn", "digits", "mlp", "text", "lstm"])
def test_the_gallery_exports_with_nothing_given(path, name):
    assert kit.export(f"gallery:{name}", path=path).ok


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_the_opset_is_the_one_asked_for(path, opset):
    assert kit.export("gallery:cnn", "1x3x16x16", path, opset=opset).ok
    assert onnx.load(path).opset_import[0].version == opset


def test_an_opset_that_cannot_hold_the_model_is_refused(path):
    model = Wrapped(lambda m, x: nn.functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1)))
    with pytest.raises(kit.ExportError, match="opset"):
        kit.export(model, "1x3x4x4", path, opset=11)
    assert not list(path.parent.iterdir())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(4.0)
        return self.layers(x.mul_(2)) + self.cache


def test_nothing_of_the_callers_changes(path):
    model, x = Stateful(), torch.rand(2, 4)
    model.layers[2].eval()
    before, x_before = copy.deepcopy(model), x.clone()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    assert kit.export(model, x, path).ok
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert model.cache is None
    torch.testing.assert_close(
        (model.state_dict(), x), (before.state_dict(), x_before), rtol=0, atol=0
    )
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]


class Nested(nn.Module):
    def forward(self, pair, unused, scale=1.0, *, extra):
        total = (pair["b"] - pair["a"]) * scale + extra["bias"]
        return {"sum": total, "note": "text", "parts": [total, pair["a"]]}


@BOTH
def test_nested_inputs_and_outputs_keep_their_order(path, exporter):
    b, a, unused, bias = torch.randn(4, 2, 3)
    inputs = kit.Inputs(({"b": b, "a": a}, unused, 2.0), {"extra": {"bias": bias}})
    result = kit.export(Nested(), inputs, path, exporter=exporter)
    assert result.ok
    assert [port.name for port in result.inputs] == ["b", "a", "unused", "bias"]
    assert [port.name for port in result.outputs] == ["sum", "parts_0", "parts_1"]
    total = (b - a) * 2 + bias
    assert_file_gives(path, [b, a, unused, bias], total, total, a)


def test_specs_give_names_types_and_axes(path):
    result = kit.export("gallery:text", "tokens:N,length=9; mask:N,length=9", path)
    assert [str(port) for port in result.inputs] == [
        "tokens: N x length, int64",
        "mask: N x length, int64",
    ]
    assert result.ok
    half = kit.export(nn.Conv2d(3, 2, 3).half(), "images:1x3x8x8:float16", path, dynamic=None)
    assert half.ok
    assert str(half.inputs[0]) == "images: 1x3x8x8, float16"


def test_real_data_as_the_input(path, tmp_path):
    Image.fromarray(sample_photo()).save(tmp_path / "photo.jpg")
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(3, 20)))
    photo = kit.export("gallery:digits", tmp_path / "photo.jpg", path, exporter="torchscript")
    assert (photo.ok, photo.inputs[0].shape) == (True, ("batch", 1, 28, 28))
    assert kit.export("gallery:mlp", str(tmp_path / "rows.npy"), path, exporter="torchscript").ok


def test_a_wrong_input_is_told_what_the_model_wants(path):
    with pytest.raises(kit.KitError, match=r"wants +model\(torch.rand\(1, 1, 28, 28\)\)") as caught:
        kit.export("gallery:digits", "1x3x224x224", path)
    assert "self.conv(image)" in str(caught.value)


def test_a_failure_is_short_and_names_the_line(path):
    path.write_bytes(b"the earlier file")
    model = Wrapped(lambda m, x: torch.linalg.eigvalsh(x @ x.mT))
    with pytest.raises(kit.ExportError) as caught:
        kit.export(model, "2x3x3", path)
    error = caught.value
    assert len(str(error).splitlines()) <= 6
    assert error.stage in str(error)
    assert "eigvalsh(x @ x.mT)" in error.source.code
    assert "Traceback" in error.log
    assert "\x1b" not in error.log
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"the earlier file"]


def test_a_wrong_file_never_takes_the_name_asked_for(path):
    model = Wrapped(lambda m, x: x * 2 if x.sum() > 0 else x * 3)
    result = kit.export(model, torch.rand(2, 4), path, rewrite=False)
    assert (result.status, result.path.name) == ("failed", "model.failed.onnx")
    assert "x.sum() > 0" in result.source.code
    assert not path.exists()


def test_a_branch_on_a_large_batch_is_caught(path):
    model = Wrapped(lambda m, x: x * 2 if x.shape[0] <= 32 else x * 3)
    assert not kit.export(model, "2x4", path, rewrite=False).ok


def test_an_interrupt_leaves_the_earlier_file(path):
    def interrupt(step):
        if step.startswith("Comparing"):
            raise KeyboardInterrupt

    path.write_bytes(b"the earlier file")
    model = nn.Linear(3, 2)
    with pytest.raises(KeyboardInterrupt), progress.reported_to(interrupt):
        kit.export(model, "1x3", path, exporter="torchscript")
    assert model.training
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"the earlier file"]


def test_vit_from_a_batch_of_one_is_right_at_three(path):
    from torchvision.models import VisionTransformer

    model = VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5).eval()
    nn.init.normal_(model.heads.head.weight)
    assert kit.export(model, torch.rand(1, 3, 32, 32), path).ok
    x = torch.randn(3, 3, 32, 32)
    assert_file_gives(path, [x], model(x))


@pytest.mark.hub
@pytest.mark.parametrize(
    "source",
    ["timm:resnet18.a1_in1k", "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
)
def test_pretrained_models_pass(path, source):
    model = kit.load_model(source, pretrained=True)
    assert kit.export(model, path=path).ok
    if source.startswith("timm"):
        x = [torch.rand(4, 3, 224, 224)]
        assert_file_gives(path, x, model(*x))
    else:  # "I love it", which only trained weights call positive
        x = [torch.tensor([[101, 1045, 2293, 2009, *[0] * 11, 102]]), torch.ones(1, 16, dtype=int)]
        x[1][0, 4:-1] = 0
        assert model(*x).logits.softmax(1)[0, 1] > 0.99
        assert_file_gives(path, x, model(*x).logits)


def test_a_dict_of_tensors_names_the_inputs(path):
    result = kit.export("gallery:mlp", {"table": torch.rand(3, 20)}, path, opset=17)
    assert (result.ok, result.inputs[0].name) == (True, "table")


def test_a_type_that_the_runtime_lacks_is_named(path):
    result = kit.export(nn.Conv2d(3, 2, 3).double(), "1x3x8x8", path)
    assert result.status == "inconclusive" and "float64" in result.message
    assert "model.float()" in result.advice


def test_a_wrong_large_file_leaves_the_earlier_weights(path, monkeypatch):
    monkeypatch.setattr("kit.graph.onnx_file.SINGLE_FILE_LIMIT", 1000)
    good, x = nn.Linear(64, 64), torch.rand(2, 64)
    assert kit.export(good, x, path, opset=17).ok
    bad = Wrapped(lambda m, x: m.fc(x) if x.sum() > 0 else -m.fc(x), fc=nn.Linear(64, 64))
    assert_file_gives(kit.export(bad, x, path, opset=17, rewrite=False).path, [x], bad(x))
    assert_file_gives(path, [x], good(x))


def test_sizes_too_small_for_a_guard_are_no_crash(path):
    layers = nn.Conv2d(3, 4, 7, stride=4), nn.Conv2d(4, 4, 5, stride=2), nn.Flatten(2)
    model = Wrapped(
        lambda m, x: m.body(x).transpose(1, 2).reshape(-1, 4), body=nn.Sequential(*layers)
    )
    assert kit.export(model, "1,3,height=224,width=224", path).ok


def test_a_closed_log_stream_is_passed_over(path):
    stream, logger = io.TextIOWrapper(io.BytesIO()), logging.getLogger("closed")
    logger.addHandler(logging.StreamHandler(stream))
    stream.close()
    assert kit.export("gallery:mlp", "1x20", path, opset=17).ok
