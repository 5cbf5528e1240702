"""The widgets in a kernel that has a stand-in for `google.colab`."""

import nbformat
import onnx
from nbclient import NotebookClient

from kit.widgets.common.still import WIDGET_VIEW

# Colab's page uses the manager that an output's metadata names. Its kernel adds the name by a
# hook on display(), which a cell's last value doesn't pass through.
COLAB = f"""import sys, types

def mark(message):
    content = message["content"]
    if {WIDGET_VIEW!r} in content.get("data", {{}}):
        content["metadata"]["manager"] = "custom"
    return message

output = types.ModuleType("google.colab.output")
output._widgets = types.SimpleNamespace(_installed_url=None)
output.enable_custom_widget_manager = lambda: get_ipython().display_pub.register_hook(mark)
sys.modules.update({{"google.colab": types.ModuleType("colab"), output.__name__: output}})
"""
GRAPH = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
SAVE = """from pathlib import Path
from kit.widgets.panels.saving import SaveBar

bar = SaveBar(Path("m.onnx"))
bar.path.value = "kept.onnx"
bar.save.click()
print(bar.message.value)"""


def test_widgets_ask_for_the_custom_manager_and_saving_warns(tmp_path, warm_kernels):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "m.onnx")
    sources = [COLAB, "import kit\nkit.Workbench()", "kit.view('m.onnx')", SAVE]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    for cell in notebook.cells[1:3]:
        live, still = cell.outputs
        assert WIDGET_VIEW in live.data and live.metadata.manager == "custom"
        assert "text/html" in still.data
    assert "Colab deletes its files" in notebook.cells[3].outputs[0].text
    assert (tmp_path / "kept.onnx").read_bytes() == (tmp_path / "m.onnx").read_bytes()
