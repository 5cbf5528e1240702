import re
import time

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b id=bold>$a$</b>"
GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
main (float[N, 64] x, bool flag, int64 turns) => (float[N, 64] y) {
    [scale] two = Constant <value = float {2}> ()
    [dense] a = MatMul (x, weight)
    [double] b = Mul (a, two)
    unnamed = Relu (b)
    [choice] c = If (flag) <
        then_branch = yes () => (float[N, 64] t) { [inner_tanh] t = Tanh (unnamed) },
        else_branch = no () => (float[N, 64] e) { e = Neg (unnamed) }
    >
    [loop] d = Loop (turns, flag, c) <
        body = turn (int64 i, bool go, float[N, 64] s) => (bool on, float[N, 64] r) {
            on = Identity (go)
            [inner_sin] r = Sin (s)
        }
    >
    y = Sigmoid (d)
}
"""
VIEW = "import kit\nviewer = kit.view('m.onnx')\nviewer"
# Playwright's own clock can reach a sandboxed frame too late, so this one is part of the frame.
NEXT_YEAR = """
from kit.widgets.netron import bundle
CLOCK = '''const today = Date.now;
globalThis.Date = class extends Date {
  static now = () => today() + 401 * 86400e3;
  constructor(...given) { super(...(given.length ? given : [Date.now()])); }
};
document.documentElement.dataset.now = new Date().getTime();'''
static = bundle.static
bundle.static = lambda name: CLOCK * (name == "frame.js") + static(name)
"""
RED, GOLD = "rgb(255, 0, 0)", "rgb(255, 215, 0)"


@pytest.fixture(autouse=True)
def model_file(server):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.node[-1].name = MARKUP
    weight = onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "weight")
    model.graph.initializer.append(weight)
    onnx.save(model, server.root / "m.onnx")


def box(lab, name, kind="node"):
    return lab.netron.locator(f'[id="{kind}-name-{name}"]')


def header(lab, name, kind="node"):
    return box(lab, name, kind).locator("> .node-item > path").first


def test_python_points_at_nodes_and_hears_clicks(lab):
    colours = {"dense": "red", "x": "gold", "inner_tanh": "red", "scale": "gold"}
    lab.open(
        VIEW,
        f"clicks = []\nviewer.on_click(clicks.append)\n"
        f"viewer.colour({colours}, {{{MARKUP!r}: 'red'}})\nviewer.select('unnamed')",
        "viewer.select('inner_tanh')",
        "viewer.select('inner_sin')",
        "viewer.select('x')\nviewer.colour({})",
        "print(clicks)",
    )
    lab.run(0)
    lab.run(1)
    selected = lab.netron.locator(".graph-node.select, .graph-input.select")
    expect(selected).to_have_id("node-name-unnamed")
    expect(header(lab, "dense")).to_have_css("fill", RED)
    expect(header(lab, "x", "input")).to_have_css("fill", GOLD)
    expect(header(lab, "double")).to_have_css("fill", GOLD)  # where Netron draws the Constant
    expect(header(lab, "yes")).to_have_css("fill", RED)
    expect(lab.page.locator(".kit-legend")).to_have_text(MARKUP)
    box(lab, "dense").locator(".node-item-type").click()
    expect(lab.netron.locator("#sidebar")).to_contain_text("dense")

    lab.run(2)
    expect(selected).to_have_id("node-name-inner_tanh")
    expect(header(lab, "inner_tanh")).to_have_css("fill", RED)
    lab.run(3)
    expect(selected).to_have_id("node-name-inner_sin")
    box(lab, "inner_sin").click()
    lab.run(4)
    expect(selected).to_have_id("input-name-x")
    expect(lab.netron.locator(".kit-coloured")).to_have_count(0)
    box(lab, "x", "input").click()
    expect(lab.netron.locator("#sidebar")).to_contain_text("Graph Properties")
    expect(lab.run(5)).to_contain_text("['dense', 'inner_sin', 'x']")


def test_draws_next_year_in_both_themes_and_keeps_names_as_text(lab):
    later = time.time() + 400 * 86400
    lab.open(NEXT_YEAR + VIEW)
    lab.run(0)
    page = lab.netron.locator("body.default")
    expect(page).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(lab.netron.locator("html[data-now]")).to_be_attached()
    assert int(lab.netron.locator("html").get_attribute("data-now")) / 1000 > later

    box(lab, "dense").locator(".node-argument").click()
    lab.netron.locator("#sidebar").get_by_text("+", exact=True).last.click()
    expect(lab.netron.locator("#sidebar")).to_contain_text("not sent to this page")
    box(lab, MARKUP).click()
    expect(lab.netron.locator("#sidebar")).to_contain_text(MARKUP)
    expect(lab.netron.locator("#bold, img")).to_have_count(0)

    lab.netron.locator("#menu-button").click()
    with lab.page.expect_download() as download:
        lab.netron.get_by_text("Export as SVG").click()
    assert "MatMul" in download.value.path().read_text("utf-8")

    if lab.themes:
        lab.set_theme("Dark")
        expect(page).to_have_css("background-color", "rgb(64, 64, 64)")


def test_drawing_takes_neither_focus_nor_scroll(lab):
    lab.open(
        "import ipywidgets, kit\nslot = ipywidgets.VBox()\n"
        "ipywidgets.VBox([ipywidgets.HTML('<div style=height:2000px>top</div>'), slot])",
    )
    expect(lab.run(0)).to_contain_text("top")
    lab.execute("slot.children = [kit.view('m.onnx')]")
    expect(lab.netron.locator("body.default .edge-label").first).to_be_attached()
    placed = re.compile(r"translate\([\d.]+,[\d.]+\)")
    expect(lab.netron.locator(".edge-label").first).to_have_attribute("transform", placed)
    assert lab.page.evaluate("document.activeElement.tagName") != "IFRAME"
    expect(lab.page.locator("iframe[title=Netron]")).not_to_be_in_viewport()
