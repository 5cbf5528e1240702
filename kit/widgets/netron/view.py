"""`view`."""

from numbers import Integral
from typing import Any

from kit.core.errors import KitError
from kit.graph.onnx_file import OnnxFile
from kit.parity.comparison import Comparison
from kit.widgets.netron.layer_graph import LayerGraph
from kit.widgets.netron.viewer import Viewer


def view(file_or_result: Any, *, height: int = 520) -> Viewer | LayerGraph:
    """Show an ONNX file, or the file of a result, in Netron.

    A report's first error is coloured, and so is each layer of `compare(..., layers=True)`.
    """
    if not isinstance(height, Integral) or height <= 0:
        raise KitError(f"height is a number of pixels, such as 520, not {height!r}.")
    viewer = Viewer(OnnxFile.open(file_or_result), height=int(height))
    if isinstance(file_or_result, Comparison) and file_or_result.layers:
        return LayerGraph(viewer, file_or_result)
    report = getattr(file_or_result, "after", file_or_result)
    if errors := getattr(report, "errors", None):
        viewer.show_finding(errors[0])
    return viewer
