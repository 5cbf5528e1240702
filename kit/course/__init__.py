"""The course: its notebooks, exercises and practice mode. Names are imported on first use."""

from typing import TYPE_CHECKING

from kit.core.lazy import lazy_names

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
else:
    __getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
