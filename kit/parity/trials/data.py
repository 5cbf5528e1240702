"""New input data in the image of an example, varied enough to catch a wrong file."""

import math
from collections.abc import Mapping

import numpy as np

from kit.core.datafiles import fit_picture, sample_photo
from kit.core.process.memory import require_memory
from kit.core.signature import Role, Shape, Signature, TensorSpec
from kit.core.specs import shape_text

BYTES_TO_DRAW = 28  # for each number: it passes through float64 copies
SIMILAR, NEGATIVE, POSITIVE, PHOTO = "new data", "negative data", "large data", "a photo"


def draw(tensor: TensorSpec, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    require_memory(math.prod(shape) * BYTES_TO_DRAW, f"Making an input of {shape_text(shape)}")
    example = tensor.example
    if example.dtype.kind in "OSU" or not example.size:
        return np.resize(example, shape)
    if tensor.role == Role.MASK:
        full = kind == POSITIVE and len(shape) != 1 and not tensor.is_float
        values = np.full(shape, example.max()) if full else _mask(shape, rng) == example.max()
    elif kind == PHOTO and tensor.role == Role.IMAGE:
        values = _photo(example, shape, rng)
    elif tensor.is_float:
        values = _floats(example, shape, kind, rng)
    else:
        values = _integers(tensor, shape, rng)
    return np.asarray(values).astype(example.dtype, order="C")


def draw_all(
    signature: Signature, sizes: Mapping[str, int], kind: str, rng: np.random.Generator
) -> list[np.ndarray]:
    return [draw(tensor, tensor.shape_at(sizes), kind, rng) for tensor in signature]


def _floats(example: np.ndarray, shape: Shape, kind: str, rng: np.random.Generator) -> np.ndarray:
    values = example.astype(np.float32)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if low == high:  # zeros or ones: a dummy that says nothing about the real data
        fresh = rng.random(shape, np.float32) + (low - 0.5 if low > 1 else 0)
    elif low >= 0:
        fresh = rng.uniform(low, high, shape)
    else:
        fresh = rng.normal(values.mean(), values.std(), shape)
    if kind == NEGATIVE:
        return -np.abs(fresh)
    return 3 * np.abs(fresh) if kind == POSITIVE else fresh


def _integers(tensor: TensorSpec, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    low, high = int(tensor.example.min()), int(tensor.example.max())
    if tensor.index_limit:
        low, high = 0, tensor.index_limit - 1
    elif low == high == 1:
        high = 3  # a length or a step, for which 0 may be refused
    elif low == high and tensor.example.dtype == np.uint8:
        low, high = 0, 255
    return rng.integers(low, high, shape, endpoint=True)


def _mask(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Rows of ones, then padding. No row is all padding, since attention has no answer there."""
    if len(shape) < 2:
        return rng.integers(0, 2, shape)
    lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True)
    return (np.arange(shape[-1]) < lengths).astype(np.int64)


def _photo(example: np.ndarray, shape: Shape, rng: np.random.Generator) -> np.ndarray:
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
