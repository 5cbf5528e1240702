"""Small files for the tests of bad input, and ways to see that nothing was touched."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import kit
from kit.cli import main

NET = "import torch\n\ndef net():\n    return torch.nn.Linear(64, 64)\n"
ONES = np.ones((1, 64), np.float32)


def matmul(path, weights=None, value=1.0, batch="N"):
    """A file that gives 64 * value for ONES. `weights` names its external data."""
    text = f"g (float[{batch}, 64] x) => (float[{batch}, 64] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 64), value, "f"), "w"))
    onnx.save(model, path, save_as_external_data=bool(weights), location=weights)
    return Path(path)


def point_weights_at(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    Path(path).write_bytes(model.SerializeToString())


def contents(folder="."):
    paths = (path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts)
    return {path: path.read_bytes() if os.path.isfile(path) else None for path in paths}  # noqa: PTH113


@contextmanager
def refused(words):
    """A KitError of one line, with the working folder left as it was."""
    before = contents()
    with pytest.raises(kit.KitError, match=words) as caught:
        yield
    assert "\n" not in str(caught.value)
    assert contents() == before


def assert_command_refuses(capsys, arguments, words):
    before = contents()
    assert main(arguments) == 2, arguments
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and words in err, (arguments, err)
    assert main([*arguments, "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["error"] == err.strip()
    assert contents() == before
