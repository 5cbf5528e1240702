"""Trials that aim at what ordinary data and sizes don't reach."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

from kit.core.signature import Role
from kit.parity.trials.data import (
    EVERY_ID,
    SIMILAR,
    SPECIAL,
    UNUSUAL,
    integer_range,
    special_integers,
)
from kit.parity.trials.maker import Trial, TrialMaker
from kit.runtimes.runner import RunError

# Limits on one aimed trial: its input's growth times the weights, its input, and its output.
_MOST_WORK, _MOST_NUMBERS = 4e9, 2**22
_MOST_AIMED_SIZES, _MOST_SWEEPS = 8, 16
_HEAVY_EXTREMES = 3  # tries for a large model's thresholds


def _special_values(plan: TrialMaker) -> Iterator[Trial]:
    """The ends of each range of integers, and the constants that an input is compared with."""
    found = {i: t.special + plan.reach.constants_for(i) for i, t in enumerate(plan.signature)}
    plan.signature = plan.signature.changed("special", found)
    numbers = [t for t in plan.signature if t.role != Role.MASK and t.example.size]
    integers = [tensor for tensor in numbers if tensor.example.dtype.kind in "iu"]
    most = max((len(t.special) / t.example.size for t in numbers), default=0)
    runs = min(2 + int(8 * most), _MOST_SWEEPS) if plan.is_light else 1
    kinds = [SPECIAL] * runs * bool(integers or (most and plan.is_light))
    kinds += [UNUSUAL] * any(special_integers(tensor, usual=False) for tensor in integers)
    for kind in kinds:
        yield from plan.at_some_size(kind) or ()


def _every_id(plan: TrialMaker) -> Iterator[Trial]:
    """One batch that holds a whole table's ids, where the model is small enough for that."""
    tables = [t for t in plan.signature if t.role == Role.TOKEN_IDS and t.example.size]
    if not tables or plan.batch_axis is None:
        return
    samples = max(len(integer_range(t)) / math.prod(t.shape_at(plan.small)) for t in tables)
    sizes = plan.small | {str(plan.batch_axis): math.ceil(samples)}
    outputs = plan.output_numbers * samples / plan.sizes[str(plan.batch_axis)]
    if outputs <= _MOST_NUMBERS and _is_affordable(plan, sizes):
        with suppress(RunError):
            yield from plan.drawn(EVERY_ID, sizes)


def _is_affordable(plan: TrialMaker, sizes: Mapping[str, int]) -> bool:
    growth = plan.numbers(sizes) / max(plan.numbers(plan.sizes), 1)
    small_enough = plan.numbers(sizes) <= _MOST_NUMBERS
    return growth <= 4 or (small_enough and growth * plan.weights <= _MOST_WORK)


def _aimed_data(plan: TrialMaker) -> Iterator[Trial]:
    """Extreme data, kept only where it turns a decision and the answer stays a number."""
    numbers = plan.reach.reads_numbers
    if not (numbers or plan.reach.open_on_data()):
        return
    base = plan.other_input()
    extremes = plan.reach.extremes(plan.signature, base, plan.rng)
    for tries, (label, arrays) in enumerate(extremes):
        kinds = {seen.decision.kind for seen in plan.reach.open_on_data()}
        if not (kinds or numbers) or (
            not plan.is_light and tries >= _HEAVY_EXTREMES and "branch" not in kinds
        ):
            return
        with suppress(RunError):
            trial, turned = plan.trial(label, plan.sizes, arrays, finite=True)
            if turned:
                yield trial


def _aimed_sizes(plan: TrialMaker) -> Iterator[Trial]:
    """Where a comparison of sizes turns, and a little beyond."""
    tried: set[tuple[int, ...]] = set()
    for seen in plan.reach.one_sided("size") * 2:  # the second time with what the first showed
        if len(seen.outcomes) > 1 or seen.follows_data:
            continue
        for base, axis, zero, way in list(seen.turning_points()):
            edge, stride = round(zero), 32 * math.ceil(abs(zero - base[axis] + way) / 32)
            for size in (edge, edge + way * (1 + edge // 8), base[axis] + way * stride):
                sizes = plan.signature.moved(base, {axis: size})
                key = tuple(sizes.values())
                if size < 1 or key in tried or len(seen.outcomes) > 1:
                    continue
                if len(tried) >= _MOST_AIMED_SIZES or not _is_affordable(plan, sizes):
                    seen.too_far = f"{axis} {edge:,}"
                    break
                tried.add(key)
                with suppress(RunError):
                    yield from plan.drawn(SIMILAR, sizes)


AIMS = (_special_values, _every_id, _aimed_data, _aimed_sizes)
