"""A real Jupyter and a Chromium that can reach nothing else. The benchmarks use these too."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

BASE_URL = "/user/someone/"
_LEAVES_LOOPBACK = re.compile(r"^https?://(?!127\.0\.0\.1(:\d+)?/)")
_PATIENCE = 120_000  # milliseconds
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}


def find_chromium():
    # The headless shell is the same engine without the browser's own interface, which takes time.
    names = [os.environ.get("KIT_CHROMIUM"), "chromium-headless-shell", "chromium"]
    names += ["chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, filter(None, names))), None)


@contextmanager
def chromium():
    flags = ["--disable-background-networking", "--disable-component-update", "--no-pings"]
    # No name resolves, so not even a request that Playwright can't see gets out.
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=flags)
        try:
            yield browser
        finally:
            browser.close()


def wait_until_logged(words, log, process, name):
    deadline = time.monotonic() + 120
    while words not in log.read_text():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{name} didn't start:\n{log.read_text()}")
        time.sleep(0.1)


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    root: Path


@contextmanager
def jupyterlab(home, **variables):
    options = [
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
        # Each of these checks would start Node.js several times.
        "--LanguageServerManager.autodetect=False",
        "--ServerApp.tornado_settings={'page_config_data': {'buildCheck': False}}",
    ]
    yield from _serve(home, "jupyterlab", "ServerApp", "IdentityProvider", options, variables)


@contextmanager
def classic_notebook(home, **variables):
    yield from _serve(home, "notebook", "NotebookApp", "NotebookApp", [], variables)


def own_settings(home):
    """The variables that keep Jupyter away from the user's own settings."""
    for name, settings in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(settings))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    return {key: str(home / name) for key, name in folders.items()}


def _serve(home, module, app, identity, options, variables):
    """Serve `home`/work under a base URL and a token."""
    root, token = home / "work", secrets.token_hex(16)
    root.mkdir()
    command = [
        *(sys.executable, "-m", module, "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        f"--notebook-dir={root}",
        f"--{app}.base_url={BASE_URL}",
        f"--{identity}.token={token}",
        *options,
    ]
    environment = os.environ | own_settings(home) | variables
    log = home / "server.log"
    with log.open("w") as stream:
        process = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream)
    try:
        wait_until_logged("is running at", log, process, "Jupyter")
        port = json.loads(next(home.glob("runtime/*server-*.json")).read_text())["port"]
        yield Server(f"http://127.0.0.1:{port}{BASE_URL}", token, root)
    finally:
        process.terminate()
        process.wait(60)


class Lab:
    """One browser window. `outside` lists the requests that tried to leave loopback."""

    themes = ("Dark", "Light")

    def __init__(self, browser, server, height=900):
        self.server, self.root, self.outside = server, server.root, []
        self.size = {"width": 1280, "height": height}
        self.context = browser.new_context(viewport=self.size, reduced_motion="reduce")
        self.context.set_default_timeout(_PATIENCE)
        self.context.route(_LEAVES_LOOPBACK, self._refuse)
        self.page = self.context.new_page()
        self.cells = self.page.locator(".jp-Notebook .jp-CodeCell")
        self.netron = self.page.frame_locator("iframe[title=Netron]")

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def open(self, *cells, name="test.ipynb"):
        """Write a notebook of code cells, open it, and wait for its kernel."""
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)
        self._visit(name)

    def _visit(self, name):
        if self.page.url.startswith(self.server.url):
            self.command("docmanager:open", path=name)
        else:
            self.page.goto(f"{self.server.url}lab/tree/{name}?reset&token={self.server.token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def run(self, index):
        """Run a cell to its end, and return its output area."""
        self.page.evaluate(
            "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
        )
        self.command("notebook:run-cell")
        return self.cells.nth(index).locator(".jp-OutputArea")

    def execute(self, code):
        """Run code in the kernel, without touching a cell."""
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        self.page.evaluate(f"code => {{ {kernel}.requestExecute({{code}}) }}", code)

    def restart(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def save(self):
        self.command("docmanager:save")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(
            state="attached"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def reset(self):
        """Ready for another notebook, without the seconds that JupyterLab takes to load."""
        self._leave()
        self._end_kernels()
        self.page.set_viewport_size(self.size)
        self.context.set_default_timeout(_PATIENCE)

    def _leave(self):
        if self.page.locator("body[data-jp-theme-light=false]").count():
            self.set_theme("Light")
        self.page.evaluate("() => { window.jupyterapp?.shell.currentWidget?.dispose() }")

    def _end_kernels(self):
        api, key = self.context.request, {"Authorization": f"token {self.server.token}"}
        for session in api.get(f"{self.server.url}api/sessions", headers=key).json():
            api.delete(f"{self.server.url}api/sessions/{session['id']}", headers=key)

    def close(self):
        self.page.close()
        self._end_kernels()
        self.context.close()


class Classic(Lab):
    """Notebook 6, which Colab has, and in which its ipywidgets 7 can be driven."""

    themes = ()

    def __init__(self, browser, server, height=900):
        super().__init__(browser, server, height)
        self.cells = self.page.locator("#notebook .code_cell")

    def _visit(self, name):
        self.page.goto(f"{self.server.url}notebooks/{name}?token={self.server.token}")
        self.page.wait_for_function("window.Jupyter?.notebook?.kernel?.widget_manager")
        self.page.wait_for_function("Jupyter.notebook.kernel.info_reply?.status")

    def _leave(self):
        self.page.evaluate("() => { window.onbeforeunload = null }")
        self.page.goto("about:blank")

    def run(self, index):
        self.page.evaluate("index => { Jupyter.notebook.get_cell(index).execute() }", index)
        self.page.wait_for_function(
            "index => Number(Jupyter.notebook.get_cell(index).input_prompt_number)", arg=index
        )
        return self.cells.nth(index).locator(".output")

    def execute(self, code):
        self.page.evaluate("code => { Jupyter.notebook.kernel.execute(code) }", code)

    def restart(self):
        self.page.evaluate("() => { Jupyter.notebook.kernel.restart() }")

    def save(self):
        self.page.evaluate("async () => { await Jupyter.notebook.save_notebook() }")


# Colab's versions come with Notebook 6 and no JupyterLab.
serve, Window = (jupyterlab, Lab) if find_spec("jupyterlab") else (classic_notebook, Classic)
