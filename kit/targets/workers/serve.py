"""The child's main loop: one line of JSON in, one out. All that a tool prints goes to the log."""

import json
import os
import queue
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np


class Session:
    def __init__(self, script: str) -> None:
        self.script = script
        self.worker: dict[str, Any] = {}
        self.model: Callable[[list[np.ndarray]], list[np.ndarray]]

    def build(self, source: str, result: str, ranges: dict) -> dict:
        self.worker = runpy.run_path(self.script)
        return self.worker["build"](source, result, ranges)

    def load(self, result: str) -> str:
        loaded = self.worker["load"](result)
        if isinstance(loaded, str):
            return loaded
        self.model = loaded
        return ""

    def run(self, path: str) -> None:
        with np.load(path) as given:
            arrays = list(given.values())
        np.savez(path, *self.model(arrays))


def _listen(descriptor: int, requests: queue.Queue) -> None:
    with os.fdopen(descriptor) as lines:
        for line in lines:
            requests.put(json.loads(line))
    # The parent is gone, so nobody would enforce the time limit.
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    requests: queue.Queue = queue.Queue()
    threading.Thread(target=_listen, args=(os.dup(0), requests), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    session = Session(sys.argv[1])
    while True:
        verb, *arguments = requests.get()
        try:
            reply = {"value": getattr(session, verb)(*arguments)}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            said = str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"
            reply = {"error": said}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
