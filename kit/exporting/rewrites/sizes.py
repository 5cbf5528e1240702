"""Other sizes of the example, at which a model's decisions go another way."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
import torch

from kit.core.errors import KitError
from kit.exporting.job import Job
from kit.exporting.rewrites.decisions import axis_symbol
from kit.models.calling.torch_runner import to_array
from kit.models.watching.values import as_given

Sizes = dict[str, int]
_CALLS = 8  # of the model, in search of one size that it takes
_LARGEST = 2**15


def job_where(job: Job, conditions: Sequence[Any]) -> Job | None:
    """The job at sizes that meet the conditions, the last of which its own sizes don't."""
    names = [name for name in job.sizes if conditions[-1].has(axis_symbol(name))]
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    candidates = (
        job.sizes | dict.fromkeys(group, size)
        for group in groups
        for size in _sizes_near(job.sizes[group[0]], conditions[-1:])
    )
    fitting = (sizes for sizes in candidates if all(_holds(c, sizes) for c in conditions[::-1]))
    return _first_taken(job, itertools.islice(fitting, _CALLS))


def general_job(job: Job, conditions: Sequence[Any], names: Sequence[str]) -> Job:
    """At larger sizes with nothing special about them: none fits a cache, and each is padded."""
    general = [~c if isinstance(c, sympy.Eq | sympy.Lt | sympy.Le) else c for c in conditions]
    for name in names:
        now = job.sizes
        larger = [size for size in _sizes_near(now[name], conditions) if size > now[name]]
        cheap = [now | {name: size} for size in larger if size not in now.values()]
        best = sorted(cheap, key=lambda sizes: -sum(_holds(c, sizes) for c in general))
        job = _first_taken(job, best[:_CALLS] + cheap[:_CALLS]) or job
    return job


def _sizes_near(size: int, conditions: Sequence[Any]) -> list[int]:
    """Early on come sizes that a model with a stride would take. An exporter fixes a size of 1."""
    limits = sorted({abs(int(n)) for c in conditions for n in c.atoms(sympy.Integer)})
    sizes = [size + 5, size + 32, size + 64, 2 * size, 3 * size, size - 32, size // 2]
    sizes += [limit + step for limit in limits for step in (1, 0, -1)]
    sizes += [size + sign * step for step in range(1, 65) for sign in (1, -1)]
    sizes += [size * 2**power for power in range(2, 12)]
    return [*(other for other in dict.fromkeys(sizes) if 1 < other <= _LARGEST), 1]


def _holds(condition: Any, sizes: Sizes) -> bool:
    numbers = {axis_symbol(name): sympy.Integer(size) for name, size in sizes.items()}
    try:
        return bool(condition.xreplace(numbers))
    except (TypeError, ZeroDivisionError, AssertionError):  # it has no meaning at these sizes
        return False


def _first_taken(job: Job, candidates: Iterable[Sizes]) -> Job | None:
    for sizes in candidates:
        tensors = tuple(_resized(job, sizes))
        with suppress(KitError), as_given(job.runner.model, job.initial):
            job.runner.run([to_array(tensor) for tensor in tensors[: len(job.runner.signature)]])
            return replace(job, tensors=tensors)
    return None


def _resized(job: Job, sizes: Sizes) -> Iterator[torch.Tensor]:
    for tensor, axes in zip(job.tensors, job.axes, strict=True):
        for axis, name in axes.items():
            repeated = torch.arange(sizes[name], device=tensor.device) % tensor.shape[axis]
            tensor = tensor.index_select(axis, repeated)
        yield tensor
