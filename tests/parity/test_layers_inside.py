"""Layers inside If, Loop, Scan and functions."""

import copy

import onnx
import pytest
import torch
from torch import nn

import kit

CELL = "a = Add(h, {x}) m = Mul(a, k) act = LeakyRelu<alpha=0.5>(m) out = Tanh(act)"
CONSTANTS = "<float k = {-0.7}, int64 n = {3}, float[2,4] h0 = {1,2,3,4,5,6,7,8}>"
GRAPHS = {
    "if": f"""c = Greater(n, zero) y = If(c) <then_branch = t () => (float[2,4] out) {{
        h = Identity(h0) e = ReduceSum<keepdims=0>(x, first) {CELL.format(x="e")} }},
        else_branch = e () => (float[2,4] other) {{ other = Neg(h0) }}>""",
    "loop": f"""y = Loop(n, "", h0) <body = b (int64 i, bool go, float[2,4] h)
        => (bool on, float[2,4] out) {{
        on = Identity(go) e = Gather(x, i) {CELL.format(x="e")} }}>""",
    "scan": f"""y = Scan(h0, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = b (float[2,4] h, float[2,4] e) => (float[2,4] out) {{ {CELL.format(x="e")} }}>""",
    "function": "e = ReduceSum<keepdims=0>(x, first) t = my.Cell(h0, e, k) y = my.Cell(t, e, k)",
    "nested": """y = Loop(n, "", h0) <body = b (int64 i, bool go, float[2,4] s)
        => (bool on, float[2,4] r) { on = Identity(go) e = Gather(x, i) late = Greater(i, zero)
        r = If(late) <then_branch = t () => (float[2,4] u) { u = my.Cell(s, e, k) },
                      else_branch = f () => (float[2,4] v) { v = Add(s, e) }> }>""",
}
FUNCTION = f"""<domain: "my", opset_import: ["": 17]>
    Cell (h, e, k) => (out) {{ {CELL.format(x="e")} }}"""


def saved(path, kind, alpha):
    constants = CONSTANTS.replace("<", "<int64 zero = {0}, int64[1] first = {0}, ")
    text = f"""<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[3,2,4] x) => (float[2,4] y) {constants} {{ {GRAPHS[kind]} }}"""
    text += FUNCTION * ("my." in text)
    onnx.save(onnx.parser.parse_model(text.replace("alpha=0.5", f"alpha={alpha}")), path)
    return path


@pytest.mark.parametrize("kind", GRAPHS)
def test_the_node_inside_is_named(tmp_path, kind):
    good, bad = saved(tmp_path / "a.onnx", kind, 0.5), saved(tmp_path / "b.onnx", kind, 0.1)
    same = kit.compare(good, saved(tmp_path / "c.onnx", kind, 0.5), layers=True)
    assert same.ok and same.layers_paired == same.layers_total
    result = kit.compare(good, bad, layers=True)
    assert (result.first_divergence, result.cause.code) == ("act", "other")
    assert "alpha=0.1" in result.cause.message
    if kind != "if":
        assert result.layer("act@2").verdict == "inherits"


@pytest.mark.parametrize("kind", ["loop", "scan", "nested"])
def test_the_copied_rounds_end_where_the_runtime_s_own_do(tmp_path, kind):
    from kit.graph.onnx_file import OnnxFile
    from kit.parity.layers.tapped import Tapped

    x = torch.randn(3, 2, 4).numpy()
    tapped = Tapped(OnnxFile.open(saved(tmp_path / "a.onnx", kind, 0.5)), [x])
    last = [node for node in tapped.nodes if node.op_type == "Tanh"][-1]
    assert (tapped.values[last.output[0]] == tapped.outputs[0]).all()


def test_a_model_s_layer_is_found_inside_a_branch(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid()).eval()
    path, x = tmp_path / "m.onnx", torch.randn(2, 4)
    torch.onnx.export(model, x, path, dynamo=False, opset_version=17)
    proto = onnx.load(path)
    branch = onnx.helper.make_graph(
        proto.graph.node, "t", [], proto.graph.output, proto.graph.initializer
    )
    branch.output[0].name = branch.node[-1].output[0] = "inner"
    true = onnx.helper.make_tensor("c", onnx.TensorProto.BOOL, [], [True])
    node = onnx.helper.make_node(
        "If", ["c"], [proto.graph.output[0].name], then_branch=branch, else_branch=branch
    )
    proto.graph.CopyFrom(
        onnx.helper.make_graph([node], "g", proto.graph.input, proto.graph.output, [true])
    )
    onnx.save(proto, path)
    changed = copy.deepcopy(model)
    changed[2].weight.data.mul_(1.5)
    assert kit.compare(model, path, x, layers=True).layers_paired == 4
    result = kit.compare(changed, path, x, layers=True)
    assert (result.first_divergence, result.cause.code) == ("2", "stale-weights")
