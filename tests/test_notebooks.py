import re

import nbformat
import pytest
from nbclient import NotebookClient

from kit.course.lab import notebooks_folder

NOTEBOOKS = sorted(notebooks_folder().glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_stored_without_outputs_and_with_working_links(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    for cell in cells:
        for link in re.findall(r"\]\(([^):]+\.ipynb)\)", cell.source):
            assert path.with_name(link).exists()


@each_notebook
def test_runs_alone_and_writes_only_to_scratch(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert [child.name for child in tmp_path.iterdir()] in ([], ["scratch"])
    for cell in notebook.cells:
        # A cell's `expect` lists what the prose around it says that the reader will see.
        shown = str(cell.get("outputs"))
        assert [words for words in cell.metadata.get("expect", []) if words not in shown] == []


@each_notebook
def test_telemetry_is_off_before_the_runtime_is_imported(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert "import onnxruntime" not in code[: code.index("import kit")]
