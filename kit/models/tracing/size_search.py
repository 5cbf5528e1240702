"""The sizes near a failing input at which a model does run."""

import time
from collections.abc import Sequence
from functools import cache, partial

from kit.core.errors import KitError
from kit.models.calling.tracer import Shape, Tracer
from kit.models.probing.axes import last_taken

Shapes = tuple[Shape, ...]
_REACH = 64
_TIME_LIMIT = 6.0


def resized(shapes: Sequence[Shape], places: Sequence[tuple[int, int]], size: int) -> Shapes:
    """`shapes`, with each (input, axis) of `places` at `size`."""
    return tuple(
        tuple(size if (index, axis) in places else old for axis, old in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def nearest_working(tracer: Tracer, failing: Shapes, working: Shapes) -> list[Shapes]:
    """The nearest smaller and larger inputs that run. `working` is any input that does."""
    if list(map(len, failing)) != list(map(len, working)):
        return [working]
    deadline = time.monotonic() + _TIME_LIMIT

    @cache
    def runs(shapes: Shapes) -> bool:
        try:
            return time.monotonic() < deadline and not tracer.trace(shapes).failure
        except KitError:  # too large to try
            return False

    def runs_at(shapes: Shapes, places: list[tuple[int, int]], size: int) -> bool:
        return runs(resized(shapes, places, size))

    # Axes that agree in both inputs, as a square's sides or a text and its mask do, move together.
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
            takes = partial(runs_at, shapes, places)
            size = next((s for s in near if s == good or takes(s)), None)
            if size is None and (good - wanted) * direction > 0:
                size = last_taken(takes, range(good, wanted, -direction))
            if size is None:
                break
            shapes = resized(shapes, places, size)
        else:
            found.append(shapes)
    return list(dict.fromkeys(found)) or [working]
