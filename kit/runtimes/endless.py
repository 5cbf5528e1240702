"""Running a graph whose Loop may never end. Only its data can tell, so a clock has to."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import onnxruntime as ort

from kit.core.errors import KitError
from kit.core.limits import MAX_LOOP_SECONDS
from kit.core.process.memory import free_memory
from kit.runtimes.runner import RunError

_SETTING = "KIT_LOOP_SECONDS"


class LoopStopped(RunError):
    """A run was cut short."""


def run_watched(session: ort.InferenceSession, feeds: dict[str, Any], file_size: int) -> list[Any]:
    """In a thread, since Python hears no Ctrl-C while ONNX Runtime runs in its own."""
    try:
        limit = float(os.environ.get(_SETTING) or MAX_LOOP_SECONDS + file_size / 1e6)
    except ValueError as error:
        raise KitError(f"{_SETTING} is a number of seconds, such as 300.") from error
    options, start, room = ort.RunOptions(), time.monotonic(), free_memory()
    with ThreadPoolExecutor(1) as pool:
        try:
            run = pool.submit(session.run, None, feeds, options)
            while not wait([run], timeout=0.1).done:
                if time.monotonic() - start > limit:
                    raise LoopStopped(
                        f"it was stopped after {limit:.0f} s, since a Loop in it may never end. "
                        f"If it only needs longer, set the environment variable {_SETTING}"
                    )
                if free_memory() < room / 4:  # a Loop keeps what each round gives
                    raise LoopStopped("it was stopped, since a Loop in it was filling the memory")
        finally:
            options.terminate = True
    return run.result()
