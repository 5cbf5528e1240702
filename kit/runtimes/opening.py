"""Opening a file for the verbs that run it. `check` and `view` take even one that never could."""

from typing import Any

from kit.core.errors import KitError
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.program import cycle_in
from kit.graph.walk import all_graphs

NEVER_RUNS = ("weights-missing", "cycle")  # the findings that `open_to_run` raises as errors


def open_to_run(source: Any) -> OnnxFile:
    file = OnnxFile.open(source)
    file.files()
    for _, name, _ in filter(None, map(cycle_in, all_graphs(file.model))):
        raise KitError(
            f'{file.path.name} has a cycle: "{name}" is made from its own result. '
            "No runtime runs that."
        )
    return file
