"""What people wrote against the first release has to keep working."""

import importlib
import re
from pathlib import Path

import nbformat
import pytest
from running import run_in_one_kernel

from kit.course.teaching.lab import notebooks_folder

# What that release's manual and notebooks import, beside the names of public_surface.json.
IMPORTS = {
    "kit.core.findings": "Finding Repair",
    "kit.course": "check_answer check_setup handout hint practice",
    "kit.course.diagrams": "last_axis memory_order node_counts pictures slices stored_shapes "
    "unet_sizes",
    "kit.course.exercise": "Attempt Exercise NotStarted Wrong",
    "kit.course.judging": "as_array built_module expect_close exported_module file_of run_file "
    "written_file",
    "kit.course.pictures": "accepted_shapes branch_sizes heights maps owners steps windows",
    "kit.course.setup_cell": "setup_cell",
    "kit.diagnosis.edits": "set_attribute",
    "kit.diagnosis.subject": "Subject finding_at offer",
    "kit.graph.onnx_file": "OnnxFile",
    "kit.graph.walk": "all_nodes attributes_of",
    "kit.repairs.rebatch": "rebatch",
}
_, *_PARTS = re.split(
    r"(?m)^# %% notebook (.*)\n",
    Path(__file__).with_name("released_notebooks.txt").read_text("utf-8"),
)
RELEASED = {
    name: text.removesuffix("\n").split("\n# %%\n")
    for name, text in zip(_PARTS[::2], _PARTS[1::2], strict=True)
}


def code_cells(path):
    cells = nbformat.read(path, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


@pytest.mark.parametrize("module", IMPORTS)
def test_the_released_imports_work(module):
    imported = importlib.import_module(module)
    assert [n for n in IMPORTS[module].split() if not callable(getattr(imported, n, None))] == []


def test_learners_copies_of_the_released_notebooks_run(tmp_path, warm_kernels):
    """Today's notebooks are all run, so only those whose code has changed are run here."""
    today = [code_cells(path)[1:] for path in notebooks_folder().glob("*.ipynb")]
    changed = {
        tmp_path / name: list(map(nbformat.v4.new_code_cell, code))
        for name, code in RELEASED.items()
        if code not in today
    }
    run_in_one_kernel(changed, warm_kernels)
    assert all(cell.execution_count for cells in changed.values() for cell in cells)
