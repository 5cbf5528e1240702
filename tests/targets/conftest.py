import os

import numpy as np
import onnx
import pytest

from kit.targets import target_named


@pytest.fixture
def needs():
    def need(name):
        target = target_named(name)
        if not target.installed:
            end = pytest.fail if os.environ.get("CI") else pytest.skip
            end(f"{target.title} is not installed: {target.install}")

    return need


@pytest.fixture
def write(tmp_path):
    """Saves a graph in ONNX's text form, with random weights of the shapes given."""

    def save(text, opset=17, name="net.onnx", **weights):
        header = f'<ir_version: 8, opset_import: ["": {opset}, "mine": 1]>'
        model, rng = onnx.parser.parse_model(f"{header} g {text}"), np.random.default_rng(0)
        for key, shape in weights.items():
            values = rng.normal(size=shape).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, key))
        for index, node in enumerate(model.graph.node):
            node.name = f"{node.op_type}_{index}"
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def conv(write):
    text = "(float[N,3,8,6] x) => (float[N,4,8,6] y) { c = Conv(x, w)  y = Tanh(c) }"
    return write(text, w=(4, 3, 1, 1))
