"""Checking the files that a command will write, before it starts on the work."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.files import as_path, check_destination, is_among
from kit.render.report import report_path

_READ = ("file", "model", "source", "reference", "candidate", "weights")
_DATA = ("input", "data", "calibration")


def check_destinations(options: argparse.Namespace) -> None:
    given = vars(options)
    written = [] if options.report is None else [report_path(options.report)]
    if given.get("plot"):
        from kit.render.figures import figure_path

        written.append(figure_path(options.plot))
    if given.get("output") and options.verb != "convert":  # whose result may be a folder
        written.append(as_path(options.output))
    read = list(_paths_in([given.get(name) for name in _READ + _DATA]))
    for index, path in enumerate(written):
        check_destination(path, read)
        if any(path.resolve() == p.resolve() or is_among(path, [p]) for p in written[:index]):
            raise KitError(f"{path} is given for two results. Give each a path of its own.")


def _paths_in(words: Any) -> Iterator[Path]:
    """Whatever may be a path in these, which include model.py:Net and images=cat.png."""
    if isinstance(words, str):
        pieces = words, words.partition("=")[2], words.partition(":")[2], words.rpartition(":")[0]
        yield from map(as_path, filter(None, pieces))
    else:
        yield from (path for word in words or () for path in _paths_in(word))
