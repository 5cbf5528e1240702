"""State, carried in plain ONNX Runtime by the very lines that the result shows."""

import copy
import json
from collections import deque

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import kit
from kit.render.blocks import Code


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.zeros(5, 4))
        self.level, self.place, self.log = torch.ones(4), 0, []

    def forward(self, x):
        self.ring[self.place] = x.mean(0)
        self.place = (self.place + 1) % 5
        self.level.mul_(0.5).add_(x.sum(0))
        self.log.append(x)
        return x * self.level - self.ring.amax(0)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.recent = nn.GRUCell(4, 3), None, deque(maxlen=2)

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        self.recent.append(self.hidden)
        return torch.stack(list(self.recent)).mean(0)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Ring, {"ring", "level", "place"}),
        (Streaming, {"hidden", "recent_0", "recent_1", "first_calls"}),
    ],
)
def test_the_file_follows_the_model_call_after_call(tmp_path, monkeypatch, kind, names):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    model = kind()
    twin = copy.deepcopy(model)
    result = kit.export(model, torch.randn(1, 4), "model.onnx", exporter="dynamo")
    assert result.ok
    assert {pair.input for pair in result.state} == names
    stored = {entry.key: entry.value for entry in onnx.load(result.path).metadata_props}
    assert json.loads(stored["kit.state"]) == result.to_dict()["state"]

    def stream():
        for x in torch.randn(12, 3, 4):
            yield {"x": x.numpy()}
            wanted = twin(x)
            torch.testing.assert_close(torch.from_numpy(scope["got"]["output"]), wanted)
            assert torch.equal(model(x), wanted)  # export has left the model as it was

    (lines,) = (block.code for block in result.summary() if isinstance(block, Code))
    scope = {"onnxruntime": onnxruntime, "result": result, "stream": stream()}
    exec(lines, scope)


def test_a_history_that_grows_for_ever_is_not_passed(tmp_path):
    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.history = []

        def forward(self, x):
            self.history.append(x)
            return sum(self.history)

    model = Everything()
    result = kit.export(model, torch.rand(1, 2), tmp_path / "m.onnx", dynamic=None, opset=17)
    assert not result.ok
    assert any("history holds other items" in note for note in result.notes)
    assert model.history == []
