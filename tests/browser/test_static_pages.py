"""A notebook that was run, read where nothing runs."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

START = """import kit, torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 3))
"""
# Each cell, and the lines that a reader must find under it.
CELLS = {
    START + "export = kit.export(model, '1x3x8x8', 'm.onnx')\nexport": [r"(?i)passed\s+\S"],
    "kit.view(export)": [r"File\s+m\.onnx\n", r"Graph\s+3 nodes\n", r"\tTanh\t"],
    "model[2].weight.data += 1\nkit.view(kit.compare(model, 'm.onnx', layers=True))": ["diverges"],
    "kit.ShapeExplorer(model, '1x3x8x8')": [r"\t1x2x4x4"],
    "kit.Workbench('m.onnx')": ["m.onnx: no error"],
    "bench = kit.Workbench(model)\nbench": [r"(?i)passed\s+\S", r"kit\.export\("],
    "bench.button.click()": [],
}


@pytest.fixture(scope="module")
def page_source(tmp_path_factory, template):
    folder = tmp_path_factory.mktemp("static")
    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "run.ipynb")
    convert = ["nbconvert", "--to=html", "--execute", "run.ipynb"]
    warm = os.environ | {"JUPYTER_PATH": template[1]}
    subprocess.run([sys.executable, "-m", *convert], cwd=folder, env=warm, check=True)
    return (folder / "run.html").read_text("utf-8")


@pytest.mark.parametrize("reader", ["nbconvert", "github"])
def test_results_and_widgets_read_offline(browser, page_source, reader):
    assert "application/vnd.jupyter.widget-state+json" in page_source
    if reader == "github":
        page_source = re.sub(r"<(style|script)\b.*?</\1>", "", page_source, flags=re.DOTALL)
    with browser.new_context(offline=True) as context:
        context.route("**/*", lambda route: route.abort())
        page = context.new_page()
        page.set_content(page_source)
        cells = page.locator(".jp-CodeCell")
        for index, lines in enumerate(CELLS.values()):
            shown = "\n".join(cells.nth(index).locator(".jp-OutputArea").all_inner_texts())
            assert [line for line in lines if not re.search(line, shown)] == [], shown
        picture = cells.nth(2).get_by_alt_text("Activations of 2")
        expect(picture).to_be_visible()
        assert picture.evaluate("image => image.naturalWidth") > 500
