"""How close is close enough."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kit.core.errors import KitError

_MASK_FILL = -1e4


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `rtol` of its own size, plus `atol` of the output's mean size.

    Scaling `atol` keeps it honest for outputs of 1e-6 and fair to outputs of 1e6.
    """

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not (0 <= self.rtol < np.inf and 0 <= self.atol < np.inf):
            raise KitError(f"Tolerances are numbers from 0 up, not {self.rtol} and {self.atol}.")

    def allowed(self, reference: np.ndarray) -> np.ndarray:
        finite = np.isfinite(reference)
        size = np.where(finite, np.abs(reference), 0)
        # A mask's fill of -1e9 would otherwise set the scale, and excuse any error.
        lowest = reference.min(initial=0, where=finite)
        filled = (reference == lowest) & (lowest <= _MASK_FILL)
        ordinary = size[finite & ~filled] if filled.sum() > 1 else size[finite]
        # In a sparse output, rounding follows the few large values and not the mean.
        scale = max(ordinary.mean(), ordinary.max() / 100) if ordinary.size else 0
        return self.rtol * size + self.atol * scale

    def used(self, reference: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Each element's error, over what it is allowed."""
        return _share(error, self.allowed(reference.astype(np.float64)))

    def __str__(self) -> str:
        if self == EXACT:
            return "exactly equal"
        return f"{self.rtol:g} of each value + {self.atol:g} of the output's mean size"


@dataclass(frozen=True)
class SampleTolerance(Tolerance):
    """A sample as a whole may be off by `rtol` of its norm. Of integers, that share may differ."""

    # An answer that happens to lie near zero is judged by the size that answers usually have.
    usual_size: float = 0
    by_row: bool = True  # False where the first axis isn't the batch

    def errors(self, reference: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Each sample's relative error."""
        rows = len(reference) if self.by_row else 1
        if reference.dtype.kind != "f":
            return (error > 0).reshape(rows, -1).mean(axis=1)
        sizes = np.maximum(sizes_of(reference, rows), self.usual_size)
        return np.sqrt(np.square(error).reshape(rows, -1).mean(axis=1)) / np.where(sizes, sizes, 1)

    def used(self, reference: np.ndarray, error: np.ndarray) -> np.ndarray:
        shares = _share(self.errors(reference, error), np.array(self.rtol))
        return np.repeat(shares, error.size // shares.size).reshape(error.shape)


def sizes_of(values: np.ndarray, rows: int) -> np.ndarray:
    """The root mean square of each row's finite numbers."""
    values = values.astype(np.float64).reshape(rows, values.size // rows)
    finite = np.isfinite(values)
    return np.sqrt(np.square(values).sum(axis=1, where=finite) / np.maximum(finite.sum(axis=1), 1))


def _share(error: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(error == 0, 0, error / allowed)


EXACT = Tolerance(0, 0)
_BY_TYPE = {  # coarsest first
    "bfloat16": Tolerance(5e-2, 5e-2),
    "float16": Tolerance(1e-2, 1e-2),
    "float32": Tolerance(1e-3, 1e-4),
    "float64": Tolerance(1e-6, 1e-7),
}


def tolerance_for(dtype: np.dtype, computed_in: Iterable[str] = ()) -> Tolerance:
    """The tolerance of the coarsest float type on the way to an output. Integers get none."""
    if "float" not in dtype.name:
        return EXACT
    types = {dtype.name, *computed_in}
    return next((_BY_TYPE[name] for name in _BY_TYPE if name in types), _BY_TYPE["bfloat16"])
