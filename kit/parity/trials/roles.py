"""Completing a signature with what the two sides know about their inputs."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kit.core.signature import Role, Signature, TensorSpec
from kit.core.size_rules import last_working
from kit.runtimes.runner import Clue, RunError, Runner

_TERM = re.compile(r"(?:(\d+)\*)?(.+)")


def completed(
    signature: Signature, reference: Runner, clues: Iterable[Mapping[int, Clue]]
) -> Signature:
    tensors = list(signature)
    for index, clue in (pair for side in clues for pair in side.items() if pair[0] < len(tensors)):
        takes = partial(_takes, reference, signature, index)
        tensor = _looking_up(tensors[index], clue, takes) if clue.rows else tensors[index]
        tensors[index] = replace(tensor, special=(*tensor.special, *clue.keys))
    sizes, takers = signature.sizes.values(), partial(_takes, reference, signature)
    indexed = (_as_index(t, sizes, partial(takers, index)) for index, t in enumerate(tensors))
    return _with_stated_sums(Signature(indexed))


def _takes(reference: Runner, signature: Signature, index: int, value: int) -> bool:
    arrays = signature.examples
    try:
        arrays[index] = np.full_like(arrays[index], value)
        reference.run(arrays)
    except (RunError, OverflowError):
        return False
    return True


def _looking_up(tensor: TensorSpec, clue: Clue, takes: Callable[[int], bool]) -> TensorSpec:
    """Where arithmetic comes before the table, the reference is asked which ids it takes."""
    example = tensor.example
    if tensor.index_limit or example.dtype.kind not in "iu" or not example.size:
        return tensor
    if tensor.role == Role.MASK and example.min() == 0:
        return tensor
    low, high = int(example.min()), int(example.max())
    if not (clue.direct and takes(clue.rows - 1)):
        high = last_working(takes, high, 1, 2 * clue.rows)
    else:
        high = clue.rows - 1
    if low > 0:
        low = 0 if takes(0) else last_working(takes, low, -1, low)
    return replace(tensor, role=Role.TOKEN_IDS, index_start=low, index_limit=high + 1)


def _as_index(
    tensor: TensorSpec, sizes: Collection[int], takes: Callable[[int], bool]
) -> TensorSpec:
    """Integers that end just where a dynamic axis does are places on it, or lengths."""
    example = tensor.example
    if tensor.role == Role.MASK or example.dtype.kind != "i" or not example.size:
        return tensor
    low, high = int(example.min()), int(example.max())
    for size in sorted(n for n in sizes if high < n and tensor.index_limit in (None, n)):
        if takes(size - 1) and not takes(size):
            return replace(tensor, role=Role.INDEX, index_start=0, index_limit=size)
    if tensor.role == Role.PLAIN and high > 1 and any(size - high in (0, 1) for size in sizes):
        return replace(tensor, role=Role.INDEX, index_start=min(low, 1))
    return tensor


def _with_stated_sums(signature: Signature) -> Signature:
    """A file may call an axis "past + new", or "2*length"."""
    names = signature.sizes
    for name in names:
        for term in filter(None, map(_TERM.fullmatch, name.replace(" ", "").split("+"))):
            if term[2] != name and term[2] in names:
                signature = signature.relating(name, term[2], int(term[1] or 1))
    return signature
