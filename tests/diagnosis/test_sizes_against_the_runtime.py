"""The kit's own arithmetic on sizes never has the last word against ONNX Runtime."""

import random

import numpy as np
import onnxruntime as ort
import pytest
from graph_text import save

import kit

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


def one_size_changed(inputs, rng):
    index = rng.randrange(len(inputs))
    sizes = list(inputs[index])
    sizes[rng.randrange(len(sizes))] = rng.randint(1, 5)
    return [type(old)(sizes) if at == index else old for at, old in enumerate(inputs)]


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
    try:
        session = ort.InferenceSession(path, options)
        session.run(None, {p.name: np.ones(p.shape, np.float32) for p in session.get_inputs()})
    except Exception:
        return False
    return True


@pytest.mark.parametrize("node", NODES)
def test_the_verdict_on_other_sizes_is_that_of_the_runtime(node, tmp_path):
    rng, verdicts = random.Random(0), set()
    for inputs in (NODES[node], *(one_size_changed(NODES[node], rng) for _ in range(16))):
        path = save(tmp_path, graph_text(node, inputs))
        verdicts.add(is_sound := runs(path))
        assert kit.check(path).ok == is_sound, inputs
    assert verdicts == {True, False} or "Pool" in node  # it runs even a window that is too large
