import math

import onnx
import onnx.parser
import pytest
import torch
from matplotlib.colors import to_rgb
from torch import nn

import kit
from kit.widgets.netron.view import SCALE, UNPAIRED, colour_of
from kit.widgets.netron.viewer import Viewer


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def stale(request, tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    path = tmp_path_factory.mktemp("stale") / "m.onnx"
    kit.export(model, "2x4", path, exporter=request.param)
    model[2].weight.data += 1
    return kit.compare(model, path, layers=True)


def click(graph, name):
    graph.viewer._handle_custom_msg({"clicked": name}, [])


def test_the_graph_opens_at_the_first_divergence(stale):
    graph = kit.view(stale)
    colours = dict(graph.viewer._colours)
    good, bad = stale.layer("0").nodes[0], stale.layer("2").nodes[0]
    assert (colours[good], colours[bad]) == (SCALE[0], SCALE[-1])
    assert [fill for _, fill in graph.viewer._legend[:6]] == list(SCALE)
    assert graph.viewer._selection["name"] == bad
    assert "Activations of 2" in graph.plots.value and "diverges" in repr(graph)


def test_a_click_shows_its_layer_and_reaches_listeners(stale):
    graph, heard = kit.view(stale), []
    graph.on_click(heard.append)
    node, port = stale.layer("1").nodes[0], graph.viewer._file.inputs[0].name
    click(graph, node)
    assert "Activations of 1" in graph.plots.value
    click(graph, port)
    assert "paired with no layer" in graph.plots.value and "<img" not in graph.plots.value
    assert heard == [node, port]
    graph.select(node)
    graph.colour({node: "gold"})
    assert "Activations of 1" in graph.plots.value and graph.viewer._colours == [[node, "gold"]]


def test_a_comparison_without_layers_is_a_plain_graph(stale):
    assert isinstance(kit.view(kit.compare(stale.path, stale.path)), Viewer)


def test_a_node_with_no_pair_is_grey(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[2,4] x) => (float[2,4] y, int64[2] s) { y = Tanh(x) [size] s = Shape(y) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    viewer = kit.view(kit.compare(path, path, layers=True)).viewer
    assert dict(viewer._colours) == {"y": SCALE[0], "size": UNPAIRED}
    assert viewer._legend[-1] == ["no pair", UNPAIRED]


def test_a_larger_error_is_darker():
    fills = [colour_of(error) for error in (0, 2e-5, 2e-4, 2e-3, 2e-2, 2)]
    lightness = [torch.tensor([0.21, 0.72, 0.07]) @ torch.tensor(to_rgb(f)) for f in fills]
    assert lightness == sorted(set(lightness), reverse=True) and len(set(fills)) == 6
    assert colour_of(math.nan) == colour_of(math.inf) == fills[-1]
