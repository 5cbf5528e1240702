"""The child that holds ONNX Runtime. It is kept for later requests, and ends with its parent."""

import atexit
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kit.core import limits
from kit.core.process.memory import free_memory

_GLANCE = 0.02  # seconds between looks at its memory


class Stopped(Exception):
    """No answer came, and the file isn't to blame."""


class Crashed(Exception):
    """The request ended the child."""


class _Child:
    def __init__(self) -> None:
        self.parent, self.version = os.getpid(), ""
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("serve.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=Path(tempfile.gettempdir()).anchor,  # Windows can't delete a folder that is in use
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._replies: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        atexit.register(self.end)

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    def end(self) -> None:
        if self.parent == os.getpid() and self.process.stdin:
            self.process.kill()
            self.process.wait()
            with suppress(OSError):
                self.process.stdin.close()

    def ask(self, request: bytes) -> Any:
        assert self.process.stdin
        try:
            self.version = self.version or self._reply()
            with suppress(OSError):  # a child that died is noticed below
                self.process.stdin.write(request)
                self.process.stdin.flush()
            return self._reply()
        except BaseException:  # a late reply would be taken for that of the next request
            self.end()
            raise

    def _reply(self) -> Any:
        deadline, room = time.monotonic() + limits.MAX_PROBE_SECONDS, 0
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._read(self._replies.get(timeout=_GLANCE))
            # Only Linux can cap a process's memory, and there zeros that take none would count.
            with suppress(psutil.Error):
                used = psutil.Process(self.process.pid).memory_info().rss
                room = room or min(used + free_memory() // 2, limits.MAX_PROBE_MEMORY)
                if used > room:
                    raise Stopped(f"it took over {room // 10**6:,} MB of memory")
        raise Stopped(f"it was stopped at the time limit of {limits.MAX_PROBE_SECONDS:g} s")

    def _read(self, line: bytes) -> Any:
        if line:
            return json.loads(line)
        status = self.process.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if not self.version or status in (-9, -15):  # killed, as when memory runs out
            raise Stopped(f"its process ended ({how})")
        raise Crashed(f"it crashed ({how})")


_children: list[_Child] = []  # at most one. A forked copy of this process starts its own
_turn = threading.RLock()


def start() -> _Child:
    """Returns at once, so that the child's imports overlap with the caller's work."""
    with _turn:
        own = (child for child in _children if child.parent == os.getpid())
        _children[:] = [child for child in own if child.process.poll() is None]
        if not _children:
            _children.append(_Child())
        return _children[-1]


def ask(request: bytes) -> Any:
    with _turn:
        return start().ask(request)
