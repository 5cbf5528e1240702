import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

BINDER = Path(__file__).parents[2] / "binder"


def test_the_configuration_is_one_that_repo2docker_reads_as_meant():
    needs = yaml.safe_load((BINDER / "environment.yml").read_text("utf-8"))["dependencies"]
    # It knows Python only as python=X.Y, and else starts from 3.10. It has bases up to 3.14.
    assert [need for need in needs if re.fullmatch(r"python=3\.1[1-4]", need)]
    # It runs ./postBuild in a Linux shell, and sees only the script's last status.
    script = (BINDER / "postBuild").read_bytes()
    assert script.startswith(b"#!/usr/bin/env bash\nset -euo pipefail\n") and b"\r" not in script
    assert not any(path.is_symlink() for path in BINDER.iterdir())


@pytest.mark.skipif(os.environ.get("KIT_TEST_HOST") != "binder", reason="run `make test-binder`")
def test_the_server_has_the_widgets_and_pip_kept_the_cpu_build():
    import torch

    assert torch.version.cuda is None
    assert metadata.distribution("torch").read_text("INSTALLER").strip() == "conda"
    command = [sys.executable, "-m", "jupyterlab.labextensions", "list"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    for extension in ("anywidget", "@jupyter-widgets/jupyterlab-manager"):
        assert re.search(rf"{extension} v.*enabled.*OK", listing), listing
