"""Two students at once behind a real JupyterHub on loopback, and the memory that each takes.

python benchmarks/hub.py [FOLDER_FOR_SCREENSHOTS]
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Browser, expect

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from lab import Lab, Server, chromium, own_settings, wait_until_logged

# Each student's model, and its convolutions, by which their graphs are told apart.
STUDENTS = {"student1": ("resnet18", 20), "student2": ("squeezenet1_1", 26)}
THREADS = {"OMP_NUM_THREADS": "1", "ORT_INTRA_OP_NUM_THREADS": "1"}


def free_ports(number: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(number)]
        for free in sockets:
            free.bind(("127.0.0.1", 0))
        return [free.getsockname()[1] for free in sockets]


@contextmanager
def jupyterhub(home: Path, password: str) -> Iterator[tuple[str, psutil.Process]]:
    public, hub, proxy = (f"http://127.0.0.1:{port}" for port in free_ports(3))
    settings = own_settings(home)
    config = {
        "JupyterHub": {
            "bind_url": public,
            "hub_bind_url": hub,
            "authenticator_class": "dummy",
            "spawner_class": "simple",
        },
        "ConfigurableHTTPProxy": {"api_url": proxy},
        "Authenticator": {"allowed_users": list(STUDENTS), "allow_all": False},
        "DummyAuthenticator": {"password": password},
        "SimpleLocalProcessSpawner": {"home_dir_template": f"{home}/{{username}}"},
        "Spawner": {
            "http_timeout": 120,
            "environment": THREADS
            | {"JUPYTERLAB_SETTINGS_DIR": settings["JUPYTERLAB_SETTINGS_DIR"]},
            "args": [
                "--allow-root",
                "--LabApp.expose_app_in_browser=True",
                "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
                "--LabApp.extension_manager=readonly",
            ],
        },
    }
    (home / "hub.json").write_text(json.dumps(config))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = home / "hub.log"
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterhub", "-f", "hub.json"],
            cwd=home,
            env=os.environ | {"PATH": path},
            stdout=stream,
            stderr=stream,
        )
    try:
        wait_until_logged("is now running", log, process, "JupyterHub")
        yield public, psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait(60)


def log_in(browser: Browser, url: str, home: Path, name: str, password: str) -> Lab:
    lab = Lab(browser, Server(f"{url}/user/{name}/", "", home / name), height=1900)
    lab.page.goto(f"{url}/hub/login")
    lab.page.get_by_label("Username").fill(name)
    lab.page.get_by_label("Password").fill(password)
    lab.page.get_by_label("Password").press("Enter")
    lab.page.locator(".jp-Launcher").wait_for()
    return lab


def report(hub: psutil.Process, moment: str) -> None:
    for name in STUDENTS:
        server = next(p for p in hub.children() if p.environ().get("JUPYTERHUB_USER") == name)
        processes = [server, *server.children(recursive=True)]
        sizes = [process.memory_full_info() for process in processes]
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        peak = sum(1024 * int(status.split("VmHWM:")[1].split()[0]) for status in statuses)
        figures = [
            sizes[0].rss,
            *(sum(getattr(s, k) for s in sizes) for k in ("rss", "pss", "uss")),
        ]
        row = "".join(f"{size / 1e6:>10,.0f}" for size in (*figures, peak))
        print(f"{moment:<16}{STUDENTS[name][0]:<16}{row}")


def main(screenshots: Path | None) -> None:
    password = secrets.token_hex(16)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, hub = stack.enter_context(jupyterhub(home, password))
        browser = stack.enter_context(chromium())
        labs = {name: log_in(browser, url, home, name, password) for name in STUDENTS}
        benches = {}
        for name, lab in labs.items():
            lab.open(f"import kit\n\nkit.Workbench('torchvision:{STUDENTS[name][0]}')")
            benches[name] = lab.run(0).locator(".kit-workbench")
        columns = "".join(
            f"{title:>10}" for title in ("server", "RSS", "PSS", "private", "peak RSS")
        )
        print(f"{'MB, server and kernel':<32}{columns}")
        report(hub, "model loaded")
        for bench in benches.values():
            bench.get_by_role("button", name="Export").click()
        for bench in benches.values():
            expect(bench.locator(".kit-progress")).to_contain_text("…")
        for name, lab in labs.items():
            bench, (model, convolutions) = benches[name], STUDENTS[name]
            expect(bench.locator(".kit-outcome .kit-badge")).to_have_text("passed", timeout=300_000)
            titles = lab.netron.locator("body.default .graph-node .node-item-type > text")
            expect(titles.filter(has_text="Conv")).to_have_count(convolutions, timeout=60_000)
            bench.get_by_role("button", name="Save").click()
            expect(bench).to_contain_text("Saved to", timeout=60_000)
            assert [file.name for file in lab.root.glob("*.onnx")] == [f"{model}.onnx"]
            assert lab.outside == []
            if screenshots:
                lab.page.screenshot(path=screenshots / f"{name}.png")
        report(hub, "exported")
        print("Both exported at once, and each saw and saved their own graph.")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
