"""The one interface that models, files and converted engines are compared through."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from kit.core.errors import KitError
from kit.core.source import SourceLine


class RunError(KitError):
    """A runner refused its input."""

    def __init__(self, message: str, source: SourceLine | None = None) -> None:
        super().__init__(message)
        self.source = source


class Runner(Protocol):
    label: str
    output_names: list[str]
    float_types: set[str]  # every float type that it computes in
    constant_outputs: set[str]  # outputs that by construction no input value can reach
    unordered_outputs: set[str]  # lists of detections, whose order means nothing

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Outputs in order, from inputs in order. Raises RunError."""
