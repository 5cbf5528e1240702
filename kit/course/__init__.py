"""The course: its notebooks, exercises and practice mode. Names are imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "check_answer": "exercises",
    "check_setup": "readiness",
    "handout": "copies",
    "hint": "exercises",
    "practice": "puzzle",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kit.course.copies import handout as handout
    from kit.course.exercises import check_answer as check_answer
    from kit.course.exercises import hint as hint
    from kit.course.puzzle import practice as practice
    from kit.course.readiness import check_setup as check_setup


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kit.course' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kit.course.{_HOMES[name]}"), name)
