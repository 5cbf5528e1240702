import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from toy_models import run_file

from kit import KitError
from kit.core.source import short_path
from kit.graph import onnx_file
from kit.graph.onnx_file import OnnxFile

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    """Weights in each place and form: raw, as a list of floats, and in a Constant node."""
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(3 * WEIGHT)),
        helper.make_node("Sum", ["x", "raw", "listed", "c"], ["y"]),
    ]
    weights = [
        numpy_helper.from_array(WEIGHT, "raw"),
        helper.make_tensor("listed", 1, WEIGHT.shape, (2 * WEIGHT).ravel()),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, WEIGHT.shape) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_weights_stay_on_disk_until_asked_for(path):
    file = OnnxFile.open(path)
    assert file.model.ByteSize() < 1000
    np.testing.assert_array_equal(file.array(file.model.graph.initializer[1]), 2 * WEIGHT)


@pytest.mark.parametrize(("limit", "files"), [(2**31, 1), (1000, 2)])
def test_saving_keeps_every_weight(path, tmp_path, monkeypatch, limit, files):
    monkeypatch.setattr(onnx_file, "SINGLE_FILE_LIMIT", limit)
    (folder := tmp_path / "out").mkdir()
    OnnxFile.open(path).save(folder / "copy.onnx")
    path.unlink()
    assert len(list(folder.iterdir())) == files
    np.testing.assert_allclose(run_file(folder / "copy.onnx", WEIGHT)[0], 7 * WEIGHT, rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 and so on", "checkpoint"),
        (None, "cut short"),
    ],
)
def test_other_files_are_named(path, content, words):
    path.write_bytes(path.read_bytes()[:20000] if content is None else content)
    with pytest.raises(KitError, match=words):
        OnnxFile.open(path)


@pytest.mark.parametrize(
    ("file", "short"),
    [
        ("/home/someone/env/lib/python3.12/site-packages/timm/layers.py", "timm/layers.py"),
        ("C:\\Users\\someone\\work\\net.py", "net.py"),
        ("/tmp/ipykernel_12/345.py", "<notebook cell>"),
    ],
)
def test_source_paths_lose_their_folders(file, short):
    assert short_path(file) == short


@pytest.mark.parametrize("seed", range(8))
def test_a_file_saved_over_itself_has_the_bytes_that_protobuf_writes(tmp_path, seed):
    """Weights of every size, some in nodes and branches, and fields on both sides of the graph."""
    rng = np.random.default_rng(seed)

    def weight(name):
        numbers = rng.random(rng.choice([0, 1, 31, 32, 1023, 1024, 5000, 600_000]), np.float32)
        return numpy_helper.from_array(numbers, name)

    branch = helper.make_graph([], "branch", [], [], [weight("inner")])
    nodes = [helper.make_node("Constant", [], ["c"], value=weight("c"))]
    nodes += [helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)]
    weights = [weight(f"w{index}") for index in range(seed)]
    ports = [helper.make_empty_tensor_value_info("y")]
    model = helper.make_model(helper.make_graph(nodes, "g", [], ports, weights), doc_string="é")
    helper.set_model_props(model, {"after": "the graph"})
    onnx.save(model, path := tmp_path / "m.onnx")
    OnnxFile.open(path).save(path)
    assert path.read_bytes() == model.SerializeToString()
