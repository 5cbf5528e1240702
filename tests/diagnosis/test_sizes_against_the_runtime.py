"""The kit's own arithmetic on sizes never has the last word against ONNX Runtime."""

import subprocess
import sys
from itertools import product

import numpy as np
import onnxruntime as ort
import pytest
from graph_text import save

import kit
from kit.graph.onnx_file import OnnxFile
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError

# Sound nodes. A tuple is the shape of a float input, and a list is an input of integers.
NODES = {
    "Add": [(2, 3, 4), (3, 1)],
    "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>": [(1, 2, 3, 3)],
    "BatchNormalization": [(2, 3, 4), (3,), (3,), (3,), (3,)],
    "Concat<axis=1>": [(2, 3, 4), (2, 1, 4)],
    "Conv<group=2, dilations=[2,1], pads=[1,0,1,0]>": [(1, 4, 3, 3), (2, 2, 3, 3), (2,)],
    "Conv<kernel_shape=[3], strides=[2]>": [(1, 2, 3), (4, 2, 3)],
    "ConvTranspose": [(1, 2, 3, 3), (2, 4, 2, 2), (4,)],
    "Expand": [(3, 1), [2, 3, 4]],
    "GRU<hidden_size=1>": [(2, 3, 4), (1, 3, 4), (1, 3, 1), (1, 6), [2, 2, 2], (1, 3, 1)],
    "Gather<axis=1>": [(2, 3), [2, -3]],
    "Gemm<transB=1>": [(2, 3), (4, 3), (4,)],
    "InstanceNormalization": [(2, 3, 4), (3,), (3,)],
    "LayerNormalization<axis=1>": [(2, 3, 4), (3, 4), (3, 4)],
    "MatMul": [(2, 3, 4), (4, 2)],
    "MaxPool<kernel_shape=[3,3]>": [(1, 2, 3, 3)],
    "MaxPool<kernel_shape=[3,3], strides=[2,2]>": [(1, 2, 3, 3)],
    "Reshape": [(2, 3, 4), [0, -1, 2]],
}


def with_one_size_off_by_one(inputs):
    for index, given in enumerate(inputs):
        for axis, step in product(range(len(given)), (-1, 1)):
            changed = type(given)(size + step * (at == axis) for at, size in enumerate(given))
            if 0 not in changed or isinstance(given, list):
                yield [*inputs[:index], changed, *inputs[index + 1 :]]


def graph_text(node, inputs):
    ports, constants = [], []
    whole = "int32" if node.startswith("GRU") else "int64"
    for index, given in enumerate(inputs):
        sizes = ",".join(map(str, given))
        if isinstance(given, tuple):
            ports.append(f"float[{sizes}] x{index}")
        else:
            constants.append(f"{whole}[{len(given)}] x{index} = {{{sizes}}}")
    names = ", ".join(f"x{index}" for index in range(len(inputs)))
    held = f"<{', '.join(constants)}>" if constants else ""
    return f"g ({', '.join(ports)}) => (float[] y) {held} {{ y = {node}({names}) }}"


def runs(path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(path, options)
        feeds = {port.name: np.ones(port.shape, np.float32) for port in session.get_inputs()}
        return session.run(None, feeds)[0].size > 0
    except Exception:
        return False


@pytest.mark.parametrize("node", NODES)
def test_the_verdict_on_other_sizes_is_that_of_the_runtime(node, tmp_path):
    verdicts = set()
    for inputs in (NODES[node], *with_one_size_off_by_one(NODES[node])):
        path = save(tmp_path, graph_text(node, inputs))
        verdicts.add(is_sound := runs(path))
        assert kit.check(path).ok == is_sound, inputs
    assert verdicts == {True, False} or "strides=[2,2]" in node  # it rounds the overhang away


def test_a_length_on_the_first_axis_is_guarded_too(tmp_path):
    text = """g (float[n] x) => (float[] y) <int64[2] axes = {0,1}> {
        a = Unsqueeze(x, axes) y = MaxPool<kernel_shape=[5]>(a) }"""
    runner = OrtRunner(OnnxFile.open(save(tmp_path, text)))
    assert runner.run([np.ones(8, np.float32)])[0].shape == (1, 1, 4)
    with pytest.raises(RunError, match="larger than its 4 input"):
        runner.run([np.ones(4, np.float32)])


def test_a_pool_that_is_left_with_nothing_kills_no_process(tmp_path):
    """With this many channels, ONNX Runtime's optimised pool divides by the size of its result."""
    text = """g (float[1,16,h,w] x) => (float[] y) {
        a = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x)
        y = AveragePool<kernel_shape=[5,5]>(a) }"""
    code = """import kit, sys, pytest
assert kit.fix(path := sys.argv[1]).ok  # it tries half the example's 64
assert "larger than its 4x8" in kit.check(path, inputs="1x16x32x64").errors[0].message
with pytest.raises(kit.KitError, match="larger than its 4x8"):
    kit.compare(path, path, "1x16x32x64")"""
    subprocess.run([sys.executable, "-c", code, save(tmp_path, text)], check=True)
