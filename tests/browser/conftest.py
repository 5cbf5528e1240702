"""Browser tests that follow one another share a window. Each has its own notebook and kernel."""

import os
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
from lab import Window, chromium, find_chromium, serve
from playwright.sync_api import expect

expect.set_options(timeout=30_000)
_open = ExitStack()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Playwright's event loop must end before other tests run notebooks in this thread."""
    try:
        return (yield)
    finally:
        if not (nextitem and nextitem.get_closest_marker("browser")):
            _open.close()


@cache
def _browser():
    if not find_chromium():
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("No Chromium is on PATH. Install it, or set KIT_CHROMIUM to a browser's path.")
    _open.callback(_browser.cache_clear)
    return _open.enter_context(chromium())


@cache
def _window(server):
    _open.callback(_window.cache_clear)
    return Window(_browser(), server)


@contextmanager
def _used(server):
    window = _window(server)
    yield window
    window.reset()
    outside, window.outside = window.outside, []  # a later request counts against the next test
    assert outside == []


@pytest.fixture(scope="module")
def browser():
    return _browser()


@pytest.fixture(scope="session")
def server(tmp_path_factory, template):
    with serve(tmp_path_factory.mktemp("jupyter"), JUPYTER_PATH=template[1]) as started:
        yield started


@pytest.fixture
def lab(browser, server):
    """A Jupyter window, 1280 px wide. A request that leaves loopback fails the test."""
    with _used(server) as window:
        yield window


@pytest.fixture(scope="module")
def module_lab(browser, server):
    """The same, for tests that share a kernel too."""
    with _used(server) as window:
        yield window
