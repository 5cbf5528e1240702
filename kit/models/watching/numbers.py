"""Numbers that report what Python compares them with, which no torch mode can see."""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# It is given the comparing frame, the outcome and the difference, and returns the outcome to use.
Listener = Callable[[FrameType, bool, float], bool]


def reporting(number: Any, listener: Listener) -> Any:
    """The same number. So is whatever is computed from it."""
    if type(number) not in _KINDS:
        return number
    wrapped = _KINDS[type(number)](number)
    wrapped.listener, wrapped.plain = listener, number
    return wrapped


def _plain(value: Any) -> Any:
    return value.plain if type(value) in _KINDS.values() else value


def _compares(name: str) -> Callable[..., Any]:
    def compare(number: Any, other: Any = 0) -> Any:
        if not isinstance(other := _plain(other), int | float):
            return NotImplemented
        outcome = bool(getattr(operator, name)(number.plain, other))
        return number.listener(sys._getframe(1), outcome, number.plain - other)

    return compare


def _computes(name: str, reflected: bool) -> Callable[..., Any]:
    def compute(number: Any, other: Any) -> Any:
        if not isinstance(other := _plain(other), int | float):
            return getattr(number.plain, f"__{'r' * reflected}{name}__")(other)
        pair = (other, number.plain) if reflected else (number.plain, other)
        return reporting(getattr(operator, name)(*pair), number.listener)

    return compute


def _reporting_kind(kind: type) -> type:
    methods = {f"__{name}__": _compares(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        methods |= {f"__{name}__": _computes(name, False), f"__r{name}__": _computes(name, True)}
    methods["__bool__"], methods["__hash__"] = _compares("ne"), kind.__hash__
    methods["__reduce__"] = lambda number: (kind, (number.plain,))
    return type(kind.__name__, (kind,), methods)


_KINDS = {kind: _reporting_kind(kind) for kind in (int, float)}
