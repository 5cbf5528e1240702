"""Opening a file for the verbs that run it. `check` and `view` take even one that never could."""

from typing import Any

from kit.core.errors import KitError
from kit.diagnosis.structure import unsorted_nodes
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import name_nodes

NEVER_RUNS = ("weights-missing", "cycle")  # the findings that `open_to_run` raises as errors


def open_to_run(source: Any) -> OnnxFile:
    file = OnnxFile.open(source)
    file.files()
    name_nodes((named := file.copy()).model)
    for finding in unsorted_nodes(named):
        if finding.code == "cycle":
            raise KitError(f"{file.path.name} has a cycle {finding.message}. No runtime runs that.")
    return file
