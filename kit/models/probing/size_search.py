"""Trying a model at other sizes: the rule of an axis, and the nearest sizes that run."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from kit.core.errors import KitError
from kit.core.size_rules import last_working
from kit.models.calling.tracer import Failure, Shape, Tracer

Shapes = tuple[Shape, ...]
Places = Sequence[tuple[int, int]]  # each an input and one of its axes
_REACH = 64


class OutOfTime(Exception):
    """Every search here ends after few tries, so only a very slow model meets its deadline."""


def resized(shapes: Sequence[Shape], places: Places, size: int) -> Shapes:
    """`shapes`, with each (input, axis) of `places` at `size`."""
    return tuple(
        tuple(size if (index, axis) in places else old for axis, old in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


class SizeSearch:
    def __init__(self, tracer: Tracer, deadline: float) -> None:
        self.tracer, self.deadline = tracer, deadline
        self.failures: dict[Shapes, Failure | None] = {}

    def runs(self, shapes: Shapes, places: Places, size: int) -> bool:
        """Raises TooLarge and OutOfTime."""
        shapes = resized(shapes, places, size)
        if shapes not in self.failures:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self.failures[shapes] = self.tracer.trace(shapes).failure
        return not self.failures[shapes]

    def _fits_and_runs(self, shapes: Shapes, places: Places, size: int) -> bool:
        with suppress(KitError):
            return self.runs(shapes, places, size)
        return False

    def nearest(self, failing: Shapes, working: Shapes) -> list[Shapes]:
        """The nearest smaller and larger inputs that run. `working` is any input that does."""
        if list(map(len, failing)) != list(map(len, working)):
            return [working]
        # Axes that agree in both inputs, such as a square's sides, move together.
        groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for index, pair in enumerate(zip(failing, working, strict=True)):
            for axis, sizes in enumerate(zip(*pair, strict=True)):
                if sizes[0] != sizes[1]:
                    groups.setdefault(sizes, []).append((index, axis))
        found = []
        for direction in (-1, 1):
            shapes = working
            for (wanted, good), places in groups.items():
                near = range(wanted, max(wanted + direction * (_REACH + 1), 0), direction)
                takes = partial(self._fits_and_runs, shapes, places)
                size = next((s for s in near if s == good or takes(s)), None)
                if size is None and (good - wanted) * direction > 0:
                    size = last_working(takes, good, -direction, abs(good - wanted) - 1)
                if size is None:
                    break
                shapes = resized(shapes, places, size)
            else:
                found.append(shapes)
        return list(dict.fromkeys(found)) or [working]
