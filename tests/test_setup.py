import json
import os
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from kit.core.errors import KitError
from kit.course import lab

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def environment(path):
    return yaml.safe_load((ROOT / path).read_text(encoding="utf-8"))


def test_the_wheel_holds_the_notebooks_and_static_files(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        held = set(wheel.namelist())
    static = [path for kind in ("js", "css") for path in (ROOT / "kit").rglob(f"*.{kind}")]
    assert static
    assert {path.relative_to(ROOT).as_posix() for path in static} <= held
    script = "from kit.course import lab; lab.copy_notebooks('../mine'); print(lab.__file__)"
    used = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True)
    assert Path(used.strip()).is_relative_to(tmp_path.resolve())
    assert lab.FIRST_NOTEBOOK in NOTEBOOKS
    assert sorted(path.name for path in (tmp_path / "mine").glob("*.ipynb")) == NOTEBOOKS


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


def test_lab_starts_on_the_first_notebook_and_stops_when_told(tmp_path):
    pytest.importorskip("jupyterlab")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    script = "import sys; from kit.course import lab; sys.exit(lab.start_lab('mine', sys.argv[1:]))"
    options = ["--no-browser", "--ip=127.0.0.1", f"--port={port}"]
    options += ["--ServerApp.port_retries=0", "--IdentityProvider.token=test"]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    own = os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", "token test")]
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [sys.executable, "-c", script, *options], cwd=tmp_path, env=own
    ) as server:
        try:
            deadline = time.monotonic() + 90
            while not list((tmp_path / "jupyter").glob("jpserver-*.json")):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            time.sleep(1)
            assert opener.open(address).url.endswith(f"/lab/tree/{lab.FIRST_NOTEBOOK}")
            listing = json.load(opener.open(f"{address}/api/contents"))["content"]
            assert lab.FIRST_NOTEBOOK in [entry["name"] for entry in listing]
        finally:
            server.terminate()
    assert server.returncode == 0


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
