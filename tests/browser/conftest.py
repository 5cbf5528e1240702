import os

import pytest
from lab import Window, chromium, find_chromium, serve
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


# Playwright's event loop must end before other tests run notebooks in this thread.
@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("No Chromium is on PATH. Install it, or set KIT_CHROMIUM to a browser's path.")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def server(tmp_path_factory, template):
    with serve(tmp_path_factory.mktemp("jupyter"), JUPYTER_PATH=template[1]) as started:
        yield started


@pytest.fixture
def lab(browser, server):
    """A Jupyter window, 1280 px wide. A request that leaves loopback fails the test."""
    window = Window(browser, server)
    yield window
    window.close()
    assert window.outside == []
