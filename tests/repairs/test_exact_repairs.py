"""Repairs that change a node's form and not its numbers."""

import numpy as np
import onnx
import pytest
from graphs import noise, run, save
from onnx.reference import ReferenceEvaluator

import kit

WEIGHTS = {"one": np.array([1]), "scales": np.array([1, 1, 2, 2], np.float32)}
# The nodes, the opset that they are right in, and the one that the file states.
RELABELLED = [
    ("m = ReduceMean<axes=[-1]>(x) n = ReduceMax<axes=[1]>(x) d = Sub(x, m) y = Add(d, n)", 17, 18),
    ("a, b = Split<axis=2>(x) y = Mul(a, b)", 17, 18),
    ("a, b = Split<axis=2, split=[1,3]>(x) y = Mul(a, b)", 11, 18),
    ("a, b = Split<axis=2, num_outputs=2>(x) y = Mul(a, b)", 18, 13),
    ("s = Squeeze<axes=[0]>(x) y = Unsqueeze<axes=[1]>(s)", 11, 13),
    ("y = Clip<min=-0.5, max=0.25>(x)", 10, 11),
    ("y = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(x)", 10, 13),
    ("y = Slice<starts=[1], ends=[3], axes=[2]>(x)", 9, 12),
    ("y, i = TopK<k=2>(x)", 9, 11),
    ("y = ReduceSum<noop_with_empty_axes=0>(x, one)", 13, 11),
    ('y = Resize<mode="linear">(x, scales)', 10, 13),
    ("y = Upsample(x, scales)", 9, 13),
    ('y = Upsample<mode="linear">(x, scales)', 9, 10),
]


def net(folder, nodes, opset, name="net.onnx", **weights):
    weights |= {key: value for key, value in WEIGHTS.items() if key in nodes}
    text = f"(float[1,2,4,4] x) => (float[?,?,?,?] y) {{ {nodes} }}"
    return save(folder, text, opset, name=name, **weights)


def assert_repaired(path, x, wanted):
    result = kit.fix(path)
    assert result.ok and len(result.before.errors) == 1, result
    np.testing.assert_allclose(run(result.path, x), wanted, atol=1e-5)
    return result


@pytest.mark.parametrize(("nodes", "right", "stated"), RELABELLED)
def test_a_form_of_another_opset(tmp_path, nodes, right, stated):
    x = noise(1, 2, 4, 4)
    wanted = run(net(tmp_path, nodes, right, "right.onnx"), x)
    result = assert_repaired(net(tmp_path, nodes, stated), x, wanted)
    assert result.after.opsets[""] == stated


def test_an_operator_that_changed_its_meaning_leaves_the_opset_open(tmp_path):
    nodes, x = "s = Softmax<axis=1>(x) y = ReduceSum<axes=[3]>(s)", noise(1, 2, 4, 4)
    result = kit.fix(path := net(tmp_path, nodes, 13))
    assert result.status == "inconclusive" and "state opset 12" in result.candidates[1].description
    wanted = run(net(tmp_path, nodes, 11, "right.onnx"), x)
    np.testing.assert_allclose(run(kit.fix(path, pick=2).path, x), wanted)


@pytest.mark.parametrize(
    ("node", "old", "new"),
    [
        ('y = Resize<mode="{}">(x, , scales)', "bilinear", "linear"),
        ('y = Resize<mode="{}">(x, , scales)', "bicubic", "cubic"),
        (
            'p = Constant<value_ints=[0,0,1,1,0,0,1,1]>() y = Pad<mode="{}">(x, p)',
            "replicate",
            "edge",
        ),
    ],
)
def test_a_mode_under_another_name(tmp_path, node, old, new):
    x = noise(1, 2, 4, 4)
    wanted = run(net(tmp_path, node.format(new), 17, "right.onnx"), x)
    assert_repaired(net(tmp_path, node.format(old), 17), x, wanted)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("kernel", "dilation", "stride"), [(3, 2, 1), (2, 3, 1), (3, 2, 2)])
def test_same_padding_with_dilation(tmp_path, mode, kernel, dilation, stride):
    import torch

    settings = f'auto_pad="{mode}", dilations=[{dilation},{dilation}], strides=[{stride},{stride}]'
    x, w = noise(1, 2, 4, 4), noise(2, 2, kernel, kernel)
    total = (4 // stride - 1) * stride + (kernel - 1) * dilation + 1 - 4
    sides = sorted([total // 2, total - total // 2], reverse=mode == "SAME_LOWER")
    padded = torch.nn.functional.pad(torch.tensor(x), sides * 2)
    wanted = torch.conv2d(padded, torch.tensor(w), stride=stride, dilation=dilation)
    assert_repaired(net(tmp_path, f"y = Conv<{settings}>(x, w)", 17, w=w), x, wanted)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("outputs", ["y, h", "o, y"])
def test_a_recurrent_layer_with_the_batch_first(tmp_path, op, gates, outputs):
    sizes = "2,7,1,5" if outputs[0] == "y" else "2,1,5"
    node = f"{outputs} = {op}<hidden_size=5, layout=1>(x, w, r)"
    text = f"(float[2,7,4] x) => (float[{sizes}] y) {{ {node} }}"
    path, x = save(tmp_path, text, w=(1, 5 * gates, 4), r=(1, 5 * gates, 5)), noise(2, 7, 4)
    # onnx's own implementation, which is given the length first.
    model = onnx.load(path)
    model.graph.node[0].attribute[1].i = 0
    (wanted,) = ReferenceEvaluator(model).run(None, {"x": x.transpose(1, 0, 2)})
    assert_repaired(path, x, np.moveaxis(wanted, -2, 0))


def test_a_missing_domain_import(tmp_path):
    text = """(float[2,4] x) => (float[2,4] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }"""
    model = onnx.load(path := save(tmp_path, text))
    del model.opset_import[1]
    onnx.save(model, path)
    assert_repaired(path, noise(2, 4), 2 * noise(2, 4))
