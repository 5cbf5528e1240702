import re
import shlex
from pathlib import Path

import pytest

from kit.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNABLE = [
    "README.md",
    "docs/exporting.md",
    "docs/models.md",
    "docs/precision.md",
    "docs/reports.md",
    "docs/layers.md",
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^):#"]+)[)#"]', page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", RUNNABLE)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_command_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(
        r"`onnx-kit ([^`]*unet[^`]*)`", (ROOT / "docs/command.md").read_text("utf-8")
    )
    statuses = {line: main(shlex.split(line)) for line in lines}
    assert statuses == {line: int("1x3x50x64" in line) for line in lines}
    assert len(lines) >= 7
