"""Python loops over the samples, which the exporters write out once for each."""

import numpy as np
import pytest
import torch
from graphs import noise, run, save
from torch import nn

import kit


def assigned(net, x):
    out = torch.zeros(len(x), 5)
    for index in range(len(x)):
        out[index] = net.fc(x[index].flatten())
    return out


LOOPS = {
    "indexed": lambda net, x: torch.stack([net.fc(x[i].flatten()) for i in range(len(x))]),
    "iterated": lambda net, x: torch.stack([sample / sample.max() for sample in x]),
    "sliced": lambda net, x: torch.cat([net.conv(x[i : i + 1]) for i in range(len(x))]),
    "rows": lambda net, x: torch.cat([x[i].reshape(2, 16).softmax(0) for i in range(len(x))]),
    "between": lambda net, x: net.fc(
        torch.stack([a * b.mean() for a, b in zip(net.conv(x), x, strict=True)]).view(len(x), -1)
    ),
    "assigned": assigned,
}


class Looping(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.conv, self.fc = loop, nn.Conv2d(2, 2, 1), nn.Linear(32, 5)

    def forward(self, x):
        return self.loop(self, x)


def exported(path, name, batch, **options):
    net, example = Looping(LOOPS[name]).eval(), torch.rand(batch, 2, 4, 4)
    torch.onnx.export(net, (example,), path, input_names=["x"], **{"dynamo": False} | options)
    return net


def assert_same(path, net, batch):
    x = noise(batch, 2, 4, 4)
    np.testing.assert_allclose(run(path, x), net(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("traced", "batch"), [(1, "dynamic"), (2, "dynamic"), (3, 5)])
@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_takes_another_batch(tmp_path, name, traced, batch):
    net = exported(path := tmp_path / "net.onnx", name, traced)
    result = kit.fix(path, batch=batch)
    assert result.proof == "stacked", result
    assert_same(result.path, net, 5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"dynamo": True}, {"opset_version": 11}])
def test_a_rolled_up_file_takes_yet_another_batch(tmp_path, options):
    net = exported(path := tmp_path / "net.onnx", "between", 2, **options)
    result = kit.fix(kit.fix(path, batch=4), batch=3)
    assert result.ok, result
    assert_same(result.path, net, 3)


@pytest.mark.filterwarnings("ignore")
def test_check_finds_the_loop_behind_a_dynamic_batch(tmp_path):
    net = exported(path := tmp_path / "net.onnx", "indexed", 3, dynamic_axes={"x": {0: "batch"}})
    (error,) = kit.check(path).errors
    assert error.code == "batch-fixed-inside" and "written out 3 times" in error.reason
    assert_same(kit.fix(path).path, net, 4)


def test_samples_that_are_treated_differently_fail(tmp_path):
    text = """(float[2,4] x) => (float[2,4] y) { a, b = Split<axis=0>(x)
        c = Relu(a) d = Neg(b) y = Concat<axis=0>(c, d) }"""
    assert kit.fix(save(tmp_path, text), batch=4).status == "failed"
