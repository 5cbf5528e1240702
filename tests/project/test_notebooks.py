import ast
import json
import os
import re
import subprocess
import sys

import nbformat
import pytest
import torch
from running import MEMORY_LIMIT, run_in_one_kernel

import kit
from kit import course
from kit.course.setup_cell import setup_cell
from kit.course.teaching.lab import notebooks_folder
from kit.targets import target_named

NOTEBOOKS = sorted(notebooks_folder().glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
# To save time, on a host a lesson's two copies share a kernel. Each goes first on one host.
KERNELS = {"colab": [("student", "solutions")], "binder": [("solutions", "student")]}.get(
    os.environ.get("KIT_TEST_HOST"), [("student",), ("solutions",)]
)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return course.handout(tmp_path_factory.mktemp("handout")).folder


@each_notebook
def test_stored_without_outputs_and_with_working_links(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    for cell in cells:
        for link in re.findall(r"\]\(([^):]+\.ipynb)\)", cell.source):
            assert path.with_name(link).exists()


@each_notebook
def test_sets_up_first_and_uses_only_public_names(path):
    cells = nbformat.read(path, as_version=4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    source = ast.literal_eval(ast.parse(code[0]).body[0].value)  # a fork may have stamped its own
    assert code[0] == setup_cell(source)
    rest = "\n".join(code[1:])
    assert "import onnxruntime" not in rest[: rest.index("import kit")]  # which ends its telemetry
    assert not re.search(r"(from|import) kit\.(?!course\b)", rest)


@pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.stem)
def test_a_lesson_opens_with_a_symptom_and_closes_with_key_points(path):
    texts = [c.source for c in nbformat.read(path, as_version=4).cells if c.cell_type == "markdown"]
    assert all(words in texts[0] for words in ("minutes", "Afterwards you can", "**The symptom:**"))
    assert any("**Predict" in text for text in texts)
    assert "## Key points" in texts[-1]
    if following := NOTEBOOKS[NOTEBOOKS.index(path) + 1 :]:
        assert f"({following[0].name})" in texts[-1].split("**Next:**")[1]


@pytest.mark.parametrize("in_one_kernel", KERNELS, ids="-".join)
@each_notebook
def test_runs_alone_within_memory_and_writes_only_to_scratch(
    path, in_one_kernel, copies, tmp_path, request
):
    # On a host, the set-up check stands for the others in starting from nothing.
    is_warm = "KIT_TEST_HOST" in os.environ and path != NOTEBOOKS[0]
    template = request.getfixturevalue("warm_kernels") if is_warm else None
    lessons = {
        tmp_path / copy: nbformat.read(copies / copy / path.name, as_version=4).cells
        for copy in in_one_kernel
    }
    assert run_in_one_kernel(lessons, template).peak_bytes < MEMORY_LIMIT
    for folder, cells in lessons.items():
        assert [child.name for child in folder.iterdir()] in ([], ["scratch"])
        assert all(cell.execution_count for cell in cells if cell.cell_type == "code")
        assert_shows_what_the_text_says(cells, folder.name)


def test_the_memory_of_a_lessons_child_process_is_counted(tmp_path):
    hold = "import time; held = b'x' * 300_000_000; time.sleep(0.5)"
    cell = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hold!r}])"
    lesson = {tmp_path / "lesson": [nbformat.v4.new_code_cell(cell)]}
    assert 300e6 < run_in_one_kernel(lesson).peak_bytes < 600e6


def assert_shows_what_the_text_says(cells, copy):
    for cell in cells:
        # A cell's `expect` lists what the prose around it says that the reader will see.
        expected = list(cell.metadata.get("expect", []))
        for target, words in cell.metadata.get("expect_with", {}).items():
            expected += words if target_named(target).installed else []
        shown = str(cell.get("outputs"))
        assert [words for words in expected if words not in shown] == []
        if cell.metadata.keys() & {"exercise", "solution"}:
            feedback = cell.outputs[-1].data["text/plain"]
            assert feedback.startswith("SOLVED") == (copy == "solutions"), feedback


def test_what_lesson_6_says_that_the_sliders_will_show():
    cells = nbformat.read(NOTEBOOKS[6], as_version=4).cells
    names = {"torch": torch, "nn": torch.nn}
    exec(next(cell.source for cell in cells if cell.source.startswith("class UNet")), names)
    shapes = "1x1x64x64", "1x3x66x66", "1x3x65x65", "1x3x64x64"
    ran = [len(kit.trace_shapes(names["model"], shape).layers) for shape in shapes]
    assert 0 == ran[0] < ran[1] < ran[2] < ran[3]


def test_no_two_lessons_write_the_same_file():
    written = [
        set(re.findall(r'scratch(?:/| / \\")([\w.]+)', p.read_text("utf-8"))) for p in NOTEBOOKS
    ]
    assert len(set().union(*written)) == sum(map(len, written)) > 30


def test_the_solutions_pass_the_linter(copies):
    pytest.importorskip("ruff")
    rules = ["--isolated", "--select=E,F,W", "--ignore=E402", "--line-length=100"]
    command = [sys.executable, "-m", "ruff", "check", *rules, "--output-format=json", copies]
    assert json.loads(subprocess.run(command, capture_output=True, check=False).stdout) == []
