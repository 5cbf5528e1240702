import pytest
from playwright.sync_api import expect
from test_debugging import fits_in_both_themes

pytestmark = pytest.mark.browser

STALE = """import torch, kit
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Sigmoid())
kit.Workbench(model)"""


def test_a_coloured_node_shows_its_layers_plots(lab):
    lab.open(STALE, "model[2].weight.data += 1")
    bench = lab.run(0).locator(".kit-workbench")
    bench.locator(".kit-shape input").fill("1x3x16x16")
    bench.get_by_role("button", name="Export").click()
    expect(bench.locator(".kit-outcome .kit-badge")).to_have_text("passed", timeout=240_000)
    lab.run(1)
    bench.get_by_role("button", name="Compare layers").click()

    graph = bench.locator(".kit-layer-graph")
    netron = graph.frame_locator("iframe[title=Netron]")
    coloured = netron.locator(".graph-node.kit-coloured")
    expect(coloured).to_have_count(4)
    expect(graph.locator(".kit-legend > span")).to_have_count(6)
    expect(netron.locator(".graph-node.select")).to_contain_text("Conv")
    expect(graph.get_by_alt_text("Activations of 2")).to_be_visible()
    coloured.filter(has_text="Tanh").locator(".node-item-type").click()
    expect(graph.get_by_alt_text("Activations of 1")).to_be_visible()
    expect(graph).to_contain_text("within rounding")
    fits_in_both_themes(lab, bench)

    with lab.page.expect_download() as download:
        bench.locator(".kit-step").get_by_role("button", name="Download").click()
    assert "kit.compare, failed" in download.value.path().read_text("utf-8")
