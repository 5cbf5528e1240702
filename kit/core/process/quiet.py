"""Collecting what libraries print, log and warn, so that it lands in a log and not on screen."""

import io
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

# The streams belong to the whole process, so one thread at a time may swap them.
_TURN = threading.RLock()
_log: ContextVar[io.StringIO | None] = ContextVar("log", default=None)


class _Switch:
    """Stands in for a stream. A thread that is capturing gets its log, and others the stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(_log.get() or self._stream, name)


@lru_cache(maxsize=32)  # keeps it alive, since a print in another thread holds no reference
def _switch(stream: Any) -> Any:
    return stream if isinstance(stream, _Switch) else _Switch(stream)


@contextmanager
def captured(log: io.StringIO | None = None) -> Iterator[None]:
    log = log or io.StringIO()
    with _TURN, ExitStack() as undo, warnings.catch_warnings(record=True, action="default") as seen:
        if not _others_print_there():
            _capture_descriptors(undo, log)
        undo.callback(log.writelines, (f"{w.filename}:{w.lineno}: {w.message}\n" for w in seen))
        undo.callback(_log.reset, _log.set(log))
        for handler in _screen_handlers():
            undo.callback(setattr, handler, "stream", handler.stream)
            handler.stream = _switch(handler.stream)
        with redirect_stdout(_switch(sys.stdout)), redirect_stderr(_switch(sys.stderr)):
            yield


def _screen_handlers() -> list[logging.StreamHandler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    plain = (handler for handler in handlers if type(handler) is logging.StreamHandler)
    return [handler for handler in plain if not getattr(handler.stream, "closed", False)]


def _others_print_there() -> bool:
    """Whether taking the descriptors would swallow another thread's output. Jupyter has its own."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    with suppress(OSError, ValueError, AttributeError):  # a stream that is no file
        screen = getattr(sys.stdout, "_stream", sys.stdout)
        return any(not thread.daemon for thread in others) and screen.fileno() == 1
    return False


def _capture_descriptors(undo: ExitStack, log: io.StringIO) -> None:
    """C++ code writes past sys.stdout."""
    sys.stdout.flush()
    sys.stderr.flush()
    sink = undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    undo.callback(lambda: log.write(sink.read().decode(errors="replace")))
    undo.callback(sink.seek, 0)
    for descriptor in (1, 2):
        undo.callback(os.close, original := os.dup(descriptor))
        undo.callback(os.dup2, original, descriptor)
        os.dup2(sink.fileno(), descriptor)
