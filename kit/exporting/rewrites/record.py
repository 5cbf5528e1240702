"""What the result says about rewrites and state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kit.core.source import SourceLine
from kit.render.result import NOT_JSON


@dataclass
class Rewrite:
    kind: str  # such as "branch", "loop" or "operator"
    what: str
    why: str
    source: SourceLine | None = None
    approximate: bool = False
    limits: str = ""  # how it is approximate, or for which sizes it holds
    nodes: list[str] = field(default_factory=list)  # left empty, those that its line became

    def __str__(self) -> str:
        limits = f"It is approximate. {self.limits}" if self.approximate else self.limits
        return f"{self.what}, because {self.why}. {limits}".strip()


@dataclass(eq=False)
class StatePair:
    """Feed `initial` to `input` on the first call, and then the last call's `output`."""

    input: str
    output: str
    initial: np.ndarray = field(repr=False, metadata=NOT_JSON)


@dataclass
class Carried:
    pair: StatePair
    place: tuple[str, str] | None  # a module and its attribute. None for the count of calls
    path: tuple = ()  # within what that attribute holds
    # What it holds before each call, until its form is settled. It may start as None or [].
    forms: Sequence[Any] = ()
