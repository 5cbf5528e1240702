"""New input data in the image of an example, varied enough to catch a wrong file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kit.core.datafiles import channel_axis, fit_picture, sample_photo
from kit.core.process.memory import require_memory
from kit.core.specs import shape_text

BYTES_TO_DRAW = 28  # for each number: it passes through float64 copies
SIMILAR, NEGATIVE, POSITIVE, PHOTO = "new data", "negative data", "large data", "a photo"


@dataclass(frozen=True, eq=False)
class Slot:
    """One input: an example of it, and the names of the axes that may change."""

    name: str
    example: np.ndarray
    axes: dict[int, str] = field(default_factory=dict)
    index_limit: int | None = None  # integers run from 0 to below this

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        shape = enumerate(self.example.shape)
        return tuple(sizes.get(self.axes.get(axis, ""), size) for axis, size in shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.example.dtype.name

    @property
    def is_picture(self) -> bool:
        shape = self.example.shape
        pixels = self.is_float or self.example.dtype == np.uint8
        return pixels and channel_axis(shape) is not None and sorted(shape)[-2] >= 32


def draw(slot: Slot, shape: tuple[int, ...], kind: str, rng: np.random.Generator) -> np.ndarray:
    require_memory(math.prod(shape) * BYTES_TO_DRAW, f"Making an input of {shape_text(shape)}")
    example = slot.example
    if example.dtype.kind in "OSU" or not example.size:
        return np.resize(example, shape)
    if kind == PHOTO and slot.is_picture:
        values = _photo(example, shape, rng)
    elif slot.is_float:
        values = _floats(example, shape, kind, rng)
    else:
        values = _integers(slot, shape, kind, rng)
    return np.asarray(values).astype(example.dtype, order="C")


def _floats(
    example: np.ndarray, shape: tuple[int, ...], kind: str, rng: np.random.Generator
) -> np.ndarray:
    values = example.astype(np.float32)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if low == high:  # zeros or ones: a dummy that says nothing about the real data
        fresh = rng.random(shape, np.float32) + (low - 0.5 if low > 1 else 0)
    elif example.size > 3 and np.isin(values, (0, 1)).all():
        return _mask(shape, rng)
    elif low >= 0:
        fresh = rng.uniform(low, high, shape)
    else:
        fresh = rng.normal(values.mean(), values.std(), shape)
    if kind == NEGATIVE:
        return -np.abs(fresh)
    return 3 * np.abs(fresh) if kind == POSITIVE else fresh


def _integers(
    slot: Slot, shape: tuple[int, ...], kind: str, rng: np.random.Generator
) -> np.ndarray:
    low, high = int(slot.example.min()), int(slot.example.max())
    if slot.index_limit:
        return rng.integers(0, slot.index_limit, shape)
    if (low, high) == (1, 1) and len(shape) < 2 and slot.example.dtype != bool:
        return rng.integers(1, 4, shape)  # a length or a step, for which 0 may be refused
    if (low, high) in ((0, 1), (1, 1)) or slot.example.dtype == bool:
        if kind == POSITIVE and len(shape) != 1:
            return np.full(shape, high)
        return _mask(shape, rng) if high else 1 - _mask(shape, rng)
    if slot.example.dtype == np.uint8 and low == high:
        low, high = 0, 255
    return rng.integers(low, high, shape, endpoint=True)


def _mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Rows of ones, then padding. No row is all padding, since attention has no answer there."""
    if len(shape) < 2:
        return rng.integers(0, 2, shape)
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
    return (np.arange(shape[-1]) < lengths).astype(np.int64)


def _photo(example: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A crop of a real photograph for each sample, on the example's scale."""
    photo, crops = sample_photo(), []
    for _ in range(shape[0] if len(shape) == 4 else 1):
        top, left, bottom, right = rng.integers(1, 140, 4)
        crop = photo[top:-bottom, left:-right][:, :: rng.choice([1, -1])]
        crops.append(fit_picture(crop, shape[-3:], "float32"))
    pixels = np.stack(crops).reshape(shape)
    if example.min() < 0:
        return (pixels - pixels.mean()) / pixels.std() * example.astype(np.float32).std()
    return pixels * (255 if example.max() > 16 or example.dtype == np.uint8 else 1)
