"""The process's memory. Work that would run out of it is refused, since that kills the kernel."""

import gc
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import psutil

from kit.core.errors import KitError
from kit.core.limits import MAX_DUMMY_ELEMENTS
from kit.core.specs import shape_text

Shapes = Sequence[Sequence[int]]
_NEGLIGIBLE = 2**25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLarge(KitError):
    """Raised before anything is allocated."""

    def __init__(self, what: str, shortage: str, advice: str = "use a smaller one") -> None:
        super().__init__(what, shortage, advice)
        self.what, self.shortage, self.advice = what, shortage, advice

    def __str__(self) -> str:
        return f"{self.what} {self.shortage}. Is a size mistyped? If not, {self.advice}."


class Footprint(NamedTuple):
    """What one run takes, without the weights."""

    peak: int = 0  # bytes of the values that are alive at one time
    outputs: int = 0  # how many numbers it returns

    @property
    def bytes(self) -> int:
        return 2 * self.peak  # kernels copy their operands into layouts of their own


def free_memory() -> int:
    """Bytes that this process can still take, under the tightest limit that it has."""
    return max(0, min(_rooms()))


def _rooms() -> Iterator[int]:
    process = psutil.Process()
    used = process.memory_info()
    yield psutil.virtual_memory().available
    with suppress(ValueError):  # JupyterHub and Binder state a user's share
        if share := int(os.environ.get("MEM_LIMIT", "")):
            yield share - used.rss
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no container, or "max"
            yield int(Path(file).read_bytes()) - used.rss
    if hasattr(psutil, "RLIMIT_AS"):  # ulimit -v and ulimit -d
        for limit, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (cap := process.rlimit(limit)[0]) > 0:
                yield cap - taken


def require_memory(needed: int, what: str) -> None:
    if needed > _NEGLIGIBLE and needed > (free := free_memory()):
        shortage = f"needs about {_size(needed)} of memory, and {_size(free)} is free"
        raise TooLarge(what, shortage, "use a smaller one, or free some memory")


def require_dummy(shape: Sequence[int], bytes_each: int) -> None:
    """With memory to spare, a mistyped size would still keep the kernel busy for a long time."""
    count, what = math.prod(size or 1 for size in shape), f"An input of {shape_text(shape)}"
    require_memory(count * bytes_each, what)
    if count > MAX_DUMMY_ELEMENTS:
        shortage = f"holds {count:,} numbers, and the limit is {MAX_DUMMY_ELEMENTS:,}"
        raise TooLarge(what, shortage, "pass the data itself")


def is_everyday(shapes: Shapes) -> bool:
    """Inputs so modest that an estimate would take longer than the run, and not refuse it."""
    return sum(map(math.prod, shapes)) <= 2**20 and all(
        max(shape) <= 1024 and shape[0] <= 16 for shape in shapes if shape
    )


def _size(size: int) -> str:
    return f"{Decimal(size) / 10**9:,.1f} GB" if size >= 10**9 else f"{size // 10**6} MB"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes many small objects, and each full scan that they set off walks all of torch."""
    with ExitStack() as undo:
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield
