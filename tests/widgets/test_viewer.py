import base64
import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import kit

GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
main (float[N, 8] x) => (float[N, 8] y) <int64[2] shape = {-1, 8}> {
    [twin] a = Reshape (x, shape)
    [twin] b = Relu (a)
    y = Neg (b)
}
"""


@pytest.fixture
def model():
    return onnx.parser.parse_model(GRAPH)


def saved(model, folder, **options):
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def sent_graph(viewer):
    return gzip.decompress(base64.b64decode(viewer.get_state()["_graph"]))


@pytest.mark.parametrize("external", [False, True])
def test_no_weights_are_sent(model, tmp_path, external):
    noise = np.random.default_rng(0).normal(size=50_000).astype(np.float32)
    model.graph.initializer.extend(
        [
            numpy_helper.from_array(noise, "large"),
            numpy_helper.from_array(noise[:64], "bias"),
            helper.make_tensor("unpacked", TensorProto.FLOAT16, [5000], noise[:5000]),
        ]
    )
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(noise))
    model.graph.node.append(constant)
    sent = sent_graph(kit.view(saved(model, tmp_path, save_as_external_data=external)))
    assert len(sent) < 600
    assert noise[:2].tobytes() not in sent
    shape, large, *_ = onnx.load_from_string(sent).graph.initializer
    assert numpy_helper.to_array(shape).tolist() == [-1, 8]
    assert list(large.dims) == [50_000]


def test_every_node_gets_a_name_and_the_file_is_unchanged(model, tmp_path):
    path = saved(model, tmp_path)
    before = path.read_bytes()
    nodes = onnx.load_from_string(sent_graph(kit.view(path))).graph.node
    assert [node.name for node in nodes] == ["twin", "twin_2", "y"]
    assert path.read_bytes() == before


def test_an_unknown_name_is_refused_with_a_suggestion(model, tmp_path):
    viewer = kit.view(saved(model, tmp_path))
    with pytest.raises(kit.KitError, match="Did you mean twin"):
        viewer.select("twn")
    with pytest.raises(kit.KitError, match="no node, input or output 'z'"):
        viewer.colour({"x": "red", "z": "red"})


def test_a_page_without_widgets_shows_an_outline(model, tmp_path):
    model.graph.input[0].name = "<b>x"
    viewer = kit.view(saved(model, tmp_path))
    viewer.colour({"twin": "red"}, {"<i>wrong": "red"})
    still = viewer._still()
    assert "&lt;b&gt;x: N x 8, float32" in still["text/html"]
    assert "<td>twin</td>" in still["text/html"] and "&lt;i&gt;wrong" in still["text/html"]
    assert "3 nodes" in still["text/plain"]


def test_viewing_loads_no_torch(model, tmp_path):
    code = "import sys, kit; kit.view(sys.argv[1]); assert not {'torch', 'sympy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code, saved(model, tmp_path)], check=True)


def drawn(viewer):
    graph = onnx.load_from_string(gzip.decompress(base64.b64decode(viewer._graph))).graph
    return [node.name for node in graph.node]


def test_a_large_graph_opens_on_its_finding_or_a_module_and_widens(tmp_path):
    names = [f"/block{i // 100}/Relu_{i}" for i in range(900)]
    lines = [f'["{name}"] v{i + 1} = Relu(v{i})' for i, name in enumerate(names)]
    lines[700] = f'[k] k = Constant <value_ints = [5]> () ["{names[700]}"] v701 = Reshape(v700, k)'
    text = f"g (float[4] v0) => (float[4] v900) {{ {' '.join(lines)} }}"
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'),
        tmp_path / "m.onnx",
    )
    viewer = kit.view(kit.check(tmp_path / "m.onnx", run=False))
    first = drawn(viewer)
    assert {"k", *names[650:750]} <= set(first) and len(first) < 150
    viewer.widen()
    assert set(first) < set(drawn(viewer)) < {"k", *names}
    viewer.widen()
    assert len(drawn(viewer)) == 901
    viewer = kit.view(tmp_path / "m.onnx", module="block2")
    assert drawn(viewer) == names[200:300]
    viewer.select("v900")
    assert drawn(viewer)[-1] == names[-1]
    with pytest.raises(kit.KitError, match="block2"):
        viewer.show_module("blok2")
