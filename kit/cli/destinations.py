"""Checking the files that a command will write, before it starts on the work."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.files import as_path, check_destination, is_among
from kit.render.report import report_path

_READ = ("file", "model", "source", "reference", "candidate", "weights")
_DATA = ("input", "data", "calibration")


def check_destinations(verb: str, given: dict[str, Any]) -> None:
    written = [report_path(given["report"])] if "report" in given else []
    if given.get("plot"):
        from kit.render.figures import figure_path

        written.append(figure_path(given["plot"]))
    if given.get("path") and verb != "convert":  # whose result may be a folder
        written.append(as_path(given["path"]))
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
