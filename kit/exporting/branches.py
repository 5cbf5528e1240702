"""Branches on values. A trace records one side, and ordinary data may never reach the other."""

from collections.abc import Iterator

import numpy as np

from kit.core.signature import Signature
from kit.core.source import SourceLine
from kit.models.calling.escapes import WatchedRunner
from kit.parity.difference import measure
from kit.parity.tolerance import tolerance_for
from kit.parity.trials.data import SIMILAR, draw
from kit.runtimes.runner import RunError

BRANCH = (
    "Python decides here from a tensor's value, and a graph keeps only one outcome. "
    "Use torch.where(condition, a, b) or torch.cond, and keep .item() and .numpy() out of forward"
)


class Branches:
    """The lines that read a tensor's value and that the tracer warned about."""

    def __init__(self, runner: WatchedRunner, signature: Signature, tracer_log: str) -> None:
        self.runner, self.signature, self.log = runner, signature, tracer_log
        self.example = signature.examples
        runner.readings = {}
        self.expected = runner.run(self.example)

    def _one_sided(self) -> list[SourceLine]:
        readings = self.runner.readings.items()
        return [
            at for at, seen in readings if len(seen) == 1 and f"{at.file}:{at.line}:" in self.log
        ]

    def data_for_other_sides(self) -> list[tuple[str, list[np.ndarray]]]:
        """Extreme inputs, kept only where they turn a branch."""
        found = []
        for label, arrays in self._extremes():
            before = set(self._one_sided())
            if not before:
                break
            try:
                self.runner.run(arrays)
            except RunError:
                continue
            if before - set(self._one_sided()):
                found.append((label, arrays))
        return found

    def _extremes(self) -> Iterator[tuple[str, list[np.ndarray]]]:
        rng = np.random.default_rng(2)
        base = [draw(tensor, tensor.shape, SIMILAR, rng) for tensor in self.signature]
        for factor in (-1, 0, 30, -30, 1e-3, 1e4, -1e4):
            pairs = zip(self.signature, base, strict=True)
            with np.errstate(over="ignore"):
                arrays = [
                    np.array(a * factor, a.dtype) if s.is_float or not factor else a
                    for s, a in pairs
                ]
            yield f"data times {factor:g}" if factor else "zeros", arrays

    def unproved(self) -> SourceLine | None:
        """A line whose other side no input took, unless that only raises or changes nothing."""
        return next((at for at in self._one_sided() if self._other_side_matters(at)), None)

    def _other_side_matters(self, source: SourceLine) -> bool:
        if not isinstance(next(iter(self.runner.readings[source])), bool):
            return True
        self.runner.inverted = source
        try:
            other = self.runner.run(self.example)
        except RunError:
            return False
        finally:
            self.runner.inverted = None
        pairs = zip(self.expected, other, strict=False)
        return any(measure(a, b, tolerance_for(a.dtype)).problem for a, b in pairs)
