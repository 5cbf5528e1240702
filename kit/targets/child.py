"""A converter in a process of its own, which may crash or hang without taking the caller along."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kit.core import progress
from kit.core.errors import without_colours
from kit.runtimes.runner import RunError
from kit.targets.target import Target

WORKERS = Path(__file__).with_name("workers")


def _in_utf8_mode(path: Path) -> str:
    """The path as the child spells it, which runs in UTF-8 mode whatever this locale is."""
    return os.fsencode(path).decode(errors="surrogateescape")


class ToolError(RunError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Child:
    """`time_limit` is for all calls together. Leaving the `with` block ends the process."""

    def __init__(self, target: Target, folder: Path, time_limit: float) -> None:
        self.target, self.folder, self.time_limit = target, folder, time_limit
        self.spent = 0.0
        self.stopped: ToolError | None = None
        self._replies: queue.Queue[bytes] = queue.Queue()

    def __enter__(self) -> "Child":
        python = self.target.require()
        self.folder.mkdir()
        env = os.environ | {"PYTHONIOENCODING": "utf-8", "TQDM_DISABLE": "1"}
        env["PATH"] = f"{python.parent}{os.pathsep}{env.get('PATH', '')}"
        env["TMPDIR"] = str(self.folder)  # so that a killed tool leaves nothing behind
        # Another Python must not see this one's packages. -P: a worker is named like its tool.
        flags = "-uP" if python == Path(sys.executable) else "-uPEs"
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-Xutf8", flags, WORKERS / "serve.py", WORKERS / f"{self.target.name}.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=env,
                start_new_session=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any process that it started
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    @property
    def log(self) -> str:
        return without_colours((self.folder / "log").read_text("utf-8", "replace"))

    def call(self, *request: Any, doing: str = "") -> Any:
        if self.stopped:
            raise self.stopped
        assert self._process.stdin
        with suppress(OSError):  # a child that died is noticed below
            self._process.stdin.write(json.dumps(request, default=_in_utf8_mode).encode() + b"\n")
            self._process.stdin.flush()
        if not (line := self._wait(doing)):
            status = self._process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self.stopped = ToolError("target-crashed", f"it crashed ({how})")
            raise self.stopped
        reply = json.loads(line)
        if "error" in reply:
            raise ToolError("target-refuses", without_colours(reply["error"]))
        return reply["value"]

    def _wait(self, doing: str) -> bytes:
        start = time.monotonic() - self.spent
        while (left := self.time_limit - self.spent) > 0:
            if doing:
                progress.step(f"{doing} ({self.spent:.0f} s)")
            try:
                return self._replies.get(timeout=min(left, 1))
            except queue.Empty:
                continue
            finally:
                self.spent = time.monotonic() - start
        message = f"it was stopped at the time limit of {self.time_limit:g} s"
        self.stopped = ToolError("time-limit", message)
        raise self.stopped

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        np.savez(path := self.folder / "arrays.npz", *arrays)
        self.call("run", path)
        with np.load(path) as outputs:
            return list(outputs.values())
