"""Collecting what libraries print, log and warn, so that it lands in a log and not on screen."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout


@contextmanager
def captured(log: io.StringIO) -> Iterator[None]:
    screen = {handler: handler.stream for handler in _screen_handlers()}
    with _captured_descriptors(log), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            for handler in screen:
                handler.setStream(log)
            with redirect_stdout(log), redirect_stderr(log):
                yield
        finally:
            # A library imported meanwhile has taken the log for its standard error.
            for handler in _screen_handlers():
                if handler.stream is log:
                    handler.setStream(screen.get(handler, sys.stderr))
            for warning in caught:
                log.write(f"{warning.filename}:{warning.lineno}: {warning.message}\n")


def _screen_handlers() -> list[logging.StreamHandler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    plain = (handler for handler in handlers if type(handler) is logging.StreamHandler)
    return [handler for handler in plain if not getattr(handler.stream, "closed", False)]


@contextmanager
def _captured_descriptors(log: io.StringIO) -> Iterator[None]:
    """C++ code writes past sys.stdout."""
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile() as sink:
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
            yield
        finally:
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            sink.seek(0)
            log.write(sink.read().decode(errors="replace"))
