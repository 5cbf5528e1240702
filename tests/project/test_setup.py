import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from kit.core.errors import KitError
from kit.course.teaching import lab

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def environment(path):
    return yaml.safe_load((ROOT / path).read_text(encoding="utf-8"))


def test_copying_keeps_edits_and_restores_what_is_missing(tmp_path):
    folder = tmp_path / "my lessons"
    lab.copy_notebooks(folder)
    edited, deleted = folder / NOTEBOOKS[0], folder / NOTEBOOKS[1]
    edited.write_text("mine")
    deleted.unlink()
    assert lab.copy_notebooks(folder) == [deleted]
    assert edited.read_text() == "mine"
    with pytest.raises(KitError, match="is a file"):
        lab.copy_notebooks(edited)


def test_the_binder_environment_is_the_root_one():
    root = environment("environment.yml")
    assert root["dependencies"].pop() == {"pip": ["-e ."]}
    assert root == environment("binder/environment.yml")
    assert "pip install --no-cache-dir -e ." in (ROOT / "binder/postBuild").read_text()


def test_conda_has_the_bounds_of_pyproject():
    """Else pip would replace conda's CPU PyTorch with a build of several gigabytes."""
    wanted = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["lab"]
    bounds = {need.name: need.specifier for need in map(Requirement, wanted)}
    on_pypi = {"pytorch-cpu": "torch", "matplotlib-base": "matplotlib"}
    listed = environment("binder/environment.yml")["dependencies"]
    needs = [Requirement(line) for line in listed if not line.startswith(("python=", "pip"))]
    assert "pytorch-cpu" in [need.name for need in needs]
    for need in needs:
        assert need.specifier == bounds[on_pypi.get(need.name, need.name)]
