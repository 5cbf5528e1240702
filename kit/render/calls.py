"""Remembering the call that made a result, as Python that makes it again."""

import dataclasses
import functools
import inspect
import math
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kit.core.files import unquote
from kit.core.specs import shape_text
from kit.render.result import Result

P = ParamSpec("P")
T = TypeVar("T")
_LONGEST_LIST = 200
_NAMES = ("dynamic", "keep_fp32")  # arguments whose text may look like a path: /proc/Conv
# For each model that the kit loaded: the call, and the folders that it left out.
_loaded: weakref.WeakKeyDictionary[Any, tuple[str, set[Path]]] = weakref.WeakKeyDictionary()


def recorded(verb: Callable[P, T]) -> Callable[P, T]:
    """Fill in `.code` on what `verb` returns. For a model, keep the call for later results."""
    signature = inspect.signature(verb)

    @functools.wraps(verb)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        made = verb(*args, **kwargs)
        script = _Script()
        words = [script.write(*pair) for pair in zip(signature.parameters, args, strict=False)]
        for name, value in kwargs.items():
            if name not in signature.parameters or value is not signature.parameters[name].default:
                words.append(f"{name}={script.write(name, value)}")
        text = f"kit.{verb.__name__}({', '.join(words)})"
        if isinstance(made, Result):
            made.code = "\n".join(["import kit", "", *script.lines, f"result = {text}"])
            made.folders = script.folders
        elif not script.lines:
            _loaded[made] = text, script.folders
        return made

    return call


class _Script:
    """Writes values as literals. What has none becomes a variable for the reader to fill in."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.folders: set[Path] = set()
        self._names: list[str] = []

    def write(self, name: str, value: Any) -> str:
        if isinstance(value, Result) and hasattr(value, "path"):
            value = value.path
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, str) and name in _NAMES:
            return repr(str(value))
        if isinstance(value, str | os.PathLike):
            return repr(self._without_folder(str(os.fspath(value))))
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, range):
            return repr(value)
        if isinstance(value, Mapping) and len(value) <= _LONGEST_LIST:
            pairs = (f"{self._key(name, k)}: {self.write(name, v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list | tuple | set) and _is_short(value):
            inside = ", ".join(self.write(name, item) for item in value)
            if isinstance(value, tuple):
                return f"({inside}{',' * (len(value) == 1)})"
            return f"[{inside}]"
        if type(value).__module__ == "kit.parity.tolerance":
            return f"kit.Tolerance{dataclasses.astuple(value)}"
        return self._variable(name, value)

    def _key(self, name: str, key: Any) -> str:
        return repr(str(key)) if isinstance(key, str) else self.write(name, key)

    def _without_folder(self, text: str) -> str:
        """A TorchScript node's name starts with a slash too, but its folder doesn't exist."""
        path = Path(unquote(text))
        if not (path.is_absolute() and os.path.isdir(path.parent)):  # noqa: PTH112 (never raises)
            return text
        if path.parent == Path(path.anchor) and not os.path.lexists(path):
            return text
        self.folders.add(path.parent)
        if path.is_relative_to(Path.cwd()):
            return path.relative_to(Path.cwd()).as_posix()
        return path.name

    def _variable(self, name: str, value: Any) -> str:
        self._names.append(name)
        if (uses := self._names.count(name)) > 1:
            name = f"{name}_{uses}"
        if hasattr(value, "forward") and value in _loaded:
            text, folders = _loaded[value]
            self.folders |= folders
            self.lines.append(f"{name} = {text}  # then any changes that you made to it")
            return name
        about = type(value).__name__
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            about += f" of {shape_text(tuple(value.shape))}, {value.dtype}"
        self.lines.append(f"{name} = ...  # your {' '.join(about.split())}")
        return name


def _is_short(items: Any) -> bool:
    arrays = sum(hasattr(item, "shape") for item in items)
    return len(items) <= _LONGEST_LIST and arrays <= 8
