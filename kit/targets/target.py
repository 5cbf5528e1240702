"""What the kit knows about a converter. Which operators it takes, only the converter knows."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kit.core.errors import KitError

ShapeRange = list[tuple[int, ...]]  # min, opt and max


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # also that of its script in workers/
    title: str
    aliases: tuple[str, ...] = ()
    suffixes: tuple[str, ...]  # the first is the default
    companion: str = ""  # the suffix of a second file that belongs to the result
    python: Callable[[], Path | None]  # the interpreter that has the tool, if any has
    install: str
    fixed_shapes: bool = False
    lowest_opset: int = 0
    profiles: bool = False  # it needs a range for each dynamic axis
    channels_last: bool = False  # it may move the channels of inputs and outputs
    reads_pytorch: bool = False
    command: Callable[[Path, Path, dict[str, ShapeRange]], str] | None = None  # to build by hand

    @property
    def installed(self) -> bool:
        return self.python() is not None

    def require(self) -> Path:
        if python := self.python():
            return python
        raise KitError(f"{self.title} is not installed. Install it with: {self.install}")


def this_python_with(*modules: str) -> Path | None:
    """Looks without importing: a converter's libraries stay out of the caller's process."""
    return Path(sys.executable) if all(map(find_spec, modules)) else None
