import gc
import os
import signal

import psutil
import pytest
import torch
from warm_kernels import RARE_COLLECTIONS, warm_template

import kit  # noqa: F401 (turns telemetry off before any test imports ONNX Runtime)
from kit.models.calling.torch_internals import exporter_hastened


def pytest_collection_modifyitems(items):
    if os.environ.get("KIT_TEST_HUB"):
        return
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.skip(reason="downloads a model; set KIT_TEST_HUB=1"))


def pytest_collection_finish():
    """Or each full collection walks through all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(RARE_COLLECTIONS)


@pytest.fixture(scope="session")
def template():
    with warm_template() as (process, folder):
        yield psutil.Process(process.pid), folder


@pytest.fixture
def warm_kernels(template, monkeypatch):
    """The test's kernels are forks of the process that this gives."""
    process, folder = template
    monkeypatch.setenv("JUPYTER_PATH", folder)
    return process


@pytest.fixture(autouse=True)
def quick_exporter():
    """A test's own call of torch.onnx.export is spared what the kit spares its calls."""
    with exporter_hastened():
        yield


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A job started in the background ignores Ctrl-C, which several tests send."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
