"""Whether there is memory to run and compare some sides on inputs of some shapes."""

import math
from collections.abc import Sequence

from kit.core.process.memory import Shapes, inputs_text, is_everyday, require_memory
from kit.parity.trials.data import BYTES_TO_DRAW
from kit.runtimes.runner import Runner

_BYTES_TO_MEASURE = 80  # for each number of an output: its error is worked out in float64


def require_room(sides: Sequence[Runner], shapes: Shapes, *, compared: bool = True) -> None:
    """Raises TooLarge. Drawing, each run and measuring take turns, so the largest counts."""
    if is_everyday(shapes):
        return
    footprints = [side.footprint(shapes) for side in sides]
    inputs, outputs = sum(map(math.prod, shapes)), max(found.outputs for found in footprints)
    stages = [found.bytes for found in footprints]
    stages += [inputs * BYTES_TO_DRAW, outputs * _BYTES_TO_MEASURE * compared]
    verb = "Comparing" if compared else "Running"
    require_memory(max(stages) + 4 * (inputs + outputs), f"{verb} on {inputs_text(shapes)}")
