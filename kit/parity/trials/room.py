"""Whether there is memory to run and compare some sides on inputs of some shapes."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from kit.core.process.memory import Footprint, Shapes, inputs_text, is_everyday, require_memory
from kit.graph.shapes.footprint import footprint_of, run_on
from kit.graph.shapes.propagation import ShapeEngine
from kit.parity.trials.data import BYTES_TO_DRAW
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import Runner

_BYTES_TO_MEASURE = 80  # for each number of an output: its error is worked out in float64
_engines: WeakKeyDictionary[OrtRunner, ShapeEngine] = WeakKeyDictionary()


def require_room(sides: Sequence[Runner], shapes: Shapes, *, compared: bool = True) -> None:
    """Raises TooLarge. Drawing, each run and measuring take turns, so the largest counts."""
    if is_everyday(shapes):
        return
    footprints = [_footprint(side, shapes) for side in sides]
    inputs, outputs = sum(map(math.prod, shapes)), max(found.outputs for found in footprints)
    stages = [found.bytes for found in footprints]
    stages += [inputs * BYTES_TO_DRAW, outputs * _BYTES_TO_MEASURE * compared]
    verb = "Comparing" if compared else "Running"
    require_memory(max(stages) + 4 * (inputs + outputs), f"{verb} on {inputs_text(shapes)}")


def _footprint(side: Runner, shapes: Shapes) -> Footprint:
    if isinstance(side, OrtRunner) and len(shapes) == len(side.input_names):
        if side not in _engines:
            _engines[side] = ShapeEngine(side.file)
        return footprint_of(
            run_on(_engines[side], dict(zip(side.input_names, shapes, strict=True)))
        )
    return side.footprint(shapes) if hasattr(side, "footprint") else Footprint()
