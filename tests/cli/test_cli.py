import json
import subprocess
import sys

import pytest
from toy_models import graph_file

from kit.cli import main


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def command(line):
        status = main([*line.split(), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return command


def test_export_then_compare(run, tmp_path):
    status, result = run("export gallery:cnn -i 2 3 32 32 --dynamic 0=batch,2=height --opset 17")
    assert (status, result["path"], result["opset"]) == (0, "cnn.onnx", 17)
    assert result["inputs"][0]["shape"] == ["batch", 3, "height", 32]
    status, result = run("compare gallery:cnn cnn.onnx --plot errors.png")
    assert (status, result["ok"]) == (0, True)
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_exit_status(run, tmp_path):
    graph_file(tmp_path / "a.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    graph_file(tmp_path / "b.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Abs(x) }")
    assert run("compare a.onnx b.onnx")[0] == 1
    status, result = run("compare a.onnx missing.onnx")
    assert status == 2
    assert "missing.onnx" in result["error"]
    assert run("export gallery:mlp --dynamic sometimes")[0] == 2


def test_models_load_and_inputs(run):
    assert list(run("models gallery digits")[1]["facts"]) == ["gallery:digits"]
    assert run("load gallery:mlp")[1]["facts"]["parameters"] == 21 * 32 + 33 * 3
    assert run("inputs gallery:digits")[1]["tensors"][0]["shape"] == [1, 1, 28, 28]


def test_view_writes_a_page(run, tmp_path):
    graph_file(tmp_path / "a.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    status, result = run("view a.onnx")
    assert status == 0
    assert (tmp_path / result["facts"]["page"]).read_text("utf-8").startswith("<!DOCTYPE html>")


def test_a_reader_that_has_left_causes_no_traceback(tmp_path):
    command = [sys.executable, "-m", "kit", "handout", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
