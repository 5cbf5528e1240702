"""Choosing the inputs on which two sides are compared, and running the reference on them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from kit.core import progress
from kit.core.process.memory import TooLarge
from kit.core.signature import Role, Signature
from kit.parity.trials.data import (
    EVERY_ID,
    MIXED,
    NEGATIVE,
    PHOTO,
    POSITIVE,
    SIMILAR,
    SMALL,
    SPECIAL,
    UNUSUAL,
    WIDE,
    draw_all,
    integer_range,
    special_integers,
)
from kit.parity.trials.reach import Reach
from kit.parity.trials.roles import completed
from kit.parity.trials.room import require_room
from kit.parity.trials.samples import Batch
from kit.runtimes.runner import Decision, RunError, Runner

EXAMPLE = "the example"
_LIGHT_INPUT = 50_000  # numbers per sample, below which more trials cost next to nothing
_LIGHT_WEIGHTS = 20_000_000
# Limits on one aimed trial: its input's growth times the weights, its input, and its output.
_MOST_WORK, _MOST_NUMBERS = 4e9, 2**22
_MOST_AIMED_SIZES, _MOST_SWEEPS = 8, 16
_HEAVY_EXTREMES = 3  # tries for a large model's thresholds


@dataclass
class Trial:
    data: str
    sizes: dict[str, int]  # of every dynamic axis
    arrays: list[np.ndarray]
    expected: list[np.ndarray]
    samples: Batch | None = None  # where the data is the user's own

    @property
    def label(self) -> str:
        return f"{self.data} at {_sizes_text(self.sizes)}" if self.sizes else self.data


@dataclass
class Plan:
    """Yields trials one at a time, so that only one batch is in memory."""

    reference: Runner
    signature: Signature
    also_at: Sequence[Mapping[str, int]] = ()  # sizes that the caller has reason to doubt
    brief: bool = False  # less new data, when every layer will be compared as well
    own_data: Iterable[Batch] = ()
    made_up: bool = True  # False for the own data alone
    watches_candidate: bool = True  # False if its decisions can only be the reference's

    def __post_init__(self) -> None:
        self.sizes, self.batch_axis = self.signature.sizes, self.signature.batch
        self.stuck: dict[str, RunError] = {}  # axes at which the reference took no second size
        self.refused: list[str] = []
        self.too_large: dict[str, TooLarge] = {}  # by the sizes that were skipped
        self.reach = Reach()
        self.ids_tried: dict[int, set[int]] = {}  # by input
        self._small = self.sizes | ({self.batch_axis: 1} if self.batch_axis else {})
        self._rng = np.random.default_rng(0)
        self._sides = [self.reference]
        self._output_numbers = self._not_finite = 0  # on the example
        require_room(self._sides, self.signature.shapes)

    def against(self, candidate: Runner) -> Iterator[Trial]:
        """The trials for which both sides have the memory. Raises TooLarge for the example."""
        self._sides = [self.reference, candidate]
        require_room(self._sides, self.signature.shapes)
        if self.made_up:
            yield self._trial(EXAMPLE, self.sizes, self.signature.examples)[0]
            clues = [side.clues() for side in self._sides]
            self.signature = completed(self.signature, self.reference, clues)
            yield from self._other_data(harsh=True)
            yield from self._other_sizes(MIXED)
            yield from self._special_values()
            yield from self._every_id()
            yield from self._aimed_data()
            yield from self._aimed_sizes()
        yield from map(self._own, self.own_data)

    def everyday(self) -> Iterator[Trial]:
        """Those with data like the example's, at the usual sizes."""
        yield self._trial(EXAMPLE, self.sizes, self.signature.examples)[0]
        yield from self._other_data(harsh=False)
        yield from self._other_sizes(SIMILAR)

    def other_input(self) -> list[np.ndarray]:
        return draw_all(self.signature, self.sizes, SIMILAR, np.random.default_rng(2))

    @property
    def _weights(self) -> int:
        return max(side.weights for side in self._sides)

    @property
    def _is_light(self) -> bool:
        return self._numbers(self._small) < _LIGHT_INPUT and self._weights < _LIGHT_WEIGHTS

    @property
    def _lifelike(self) -> str:
        return PHOTO if any(t.role == Role.IMAGE for t in self.signature) else SIMILAR

    def _numbers(self, sizes: Mapping[str, int]) -> int:
        return sum(map(math.prod, self.signature.shapes_at(sizes)))

    def _other_data(self, harsh: bool) -> Iterator[Trial]:
        floats = any(tensor.is_float for tensor in self.signature)
        kinds = [SIMILAR, *[NEGATIVE] * floats, POSITIVE, *[PHOTO] * (self._lifelike == PHOTO)]
        if self._is_light:
            kinds += [SIMILAR, *([SMALL, WIDE] if floats and harsh else [SIMILAR] * 2)]
        elif self.brief:  # it takes two inputs of one size to see the output respond
            kinds = kinds[: 1 if self._small == self.sizes else 2]
        for kind in kinds:
            if (trials := self._at_some_size(kind)) is None and kind not in (SMALL, WIDE):
                self.refused.append(Trial(kind, self.sizes, [], []).label)
            yield from trials or ()

    def _at_some_size(self, kind: str) -> list[Trial] | None:
        """At batch 1 or, if the reference refuses that, at the example's sizes."""
        for sizes in (self._small, self.sizes)[: 1 + (self._small != self.sizes)]:
            with suppress(RunError):
                return self._drawn(kind, sizes)
        return None

    def _other_sizes(self, batch_kind: str) -> Iterator[Trial]:
        batch, small = self.batch_axis, self._small
        if batch:
            wanted = 4 if self._is_light else 2
            yield from self._along(batch, [2, 3, 5, 8, 4], wanted, self.sizes, batch_kind)
        others = [name for name in self.sizes if name != batch]
        for name in others:
            if name not in self._followers():
                yield from self._along(name, _sizes_around(small[name]), 3, small, self._lifelike)
        if others and len(self.sizes) > 1:
            doubled = {name: 2 * n for name, n in small.items() if name not in self._followers()}
            together = self.signature.moved(small, doubled)
            try:
                if trials := self._drawn(self._lifelike, together):
                    self.stuck = {name: why for name, why in self.stuck.items() if name == batch}
                    yield from trials
            except RunError:
                self.refused.append(Trial(self._lifelike, together, [], []).label)
        for sizes in self.also_at:
            with suppress(RunError):
                yield from self._drawn(SIMILAR, self.signature.moved(small, sizes))

    def _followers(self) -> set[str]:
        return {other for name in self.sizes for other in self.signature.followers(name)}

    def _along(
        self, name: str, candidates: list[int], wanted: int, base: dict[str, int], kind: str
    ) -> Iterator[Trial]:
        refusals, taken, stated = [], set[int](), self.signature
        candidates = [size for size in candidates if stated.takes(name, size)] or candidates
        for self.signature in _relations(stated, name):
            for size in candidates if self.signature is stated else candidates[:3]:
                try:
                    trials = self._drawn(kind, self.signature.moved(base, {name: size}))
                except RunError as error:
                    refusals.append(RunError(f"at {name} {size}: {error}", error.source))
                    continue
                yield from trials
                taken.update(trial.sizes[name] for trial in trials)
                if len(taken) == wanted:
                    break
            if not refusals or taken - {self.sizes[name]}:
                self.stuck = {a: why for a, why in self.stuck.items() if a not in self._followers()}
                return
        self.signature, self.stuck[name] = stated, refusals[0]

    def _special_values(self) -> Iterator[Trial]:
        """The ends of each range of integers, and the constants that an input is compared with."""
        found = {i: t.special + self.reach.constants_for(i) for i, t in enumerate(self.signature)}
        self.signature = self.signature.changed("special", found)
        numbers = [t for t in self.signature if t.role != Role.MASK and t.example.size]
        integers = [tensor for tensor in numbers if tensor.example.dtype.kind in "iu"]
        most = max((len(t.special) / t.example.size for t in numbers), default=0)
        runs = min(2 + int(8 * most), _MOST_SWEEPS) if self._is_light else 1
        kinds = [SPECIAL] * runs * bool(integers or (most and self._is_light))
        kinds += [UNUSUAL] * any(special_integers(tensor, usual=False) for tensor in integers)
        for kind in kinds:
            yield from self._at_some_size(kind) or ()

    def _every_id(self) -> Iterator[Trial]:
        """One batch that holds a whole table's ids, where the model is small enough for that."""
        tables = [t for t in self.signature if t.role == Role.TOKEN_IDS and t.example.size]
        if not tables or self.batch_axis in (None, *self.stuck):
            return
        samples = max(len(integer_range(t)) / math.prod(t.shape_at(self._small)) for t in tables)
        sizes = self._small | {str(self.batch_axis): math.ceil(samples)}
        outputs = self._output_numbers * samples / self.sizes[str(self.batch_axis)]
        if outputs <= _MOST_NUMBERS and self._is_affordable(sizes):
            with suppress(RunError):
                yield from self._drawn(EVERY_ID, sizes)

    def _is_affordable(self, sizes: Mapping[str, int]) -> bool:
        growth = self._numbers(sizes) / max(self._numbers(self.sizes), 1)
        small_enough = self._numbers(sizes) <= _MOST_NUMBERS
        return growth <= 4 or (small_enough and growth * self._weights <= _MOST_WORK)

    def _aimed_data(self) -> Iterator[Trial]:
        """Extreme data, kept only where it turns a decision and the answer stays a number."""
        if not self.reach.open_on_data():
            return
        base = self.other_input()
        extremes = self.reach.extremes(self.signature, base, self._rng)
        for tries, (label, arrays) in enumerate(extremes):
            kinds = {seen.decision.kind for seen in self.reach.open_on_data()}
            if not kinds or (
                not self._is_light and tries >= _HEAVY_EXTREMES and "branch" not in kinds
            ):
                return
            with suppress(RunError):
                trial, turned = self._trial(label, self.sizes, arrays, finite=True)
                if turned:
                    yield trial

    def _aimed_sizes(self) -> Iterator[Trial]:
        """Where a comparison of sizes turns, and a little beyond."""
        tried: set[tuple[int, ...]] = set()
        for seen in self.reach.one_sided("size") * 2:  # the second time with what the first showed
            if len(seen.outcomes) > 1 or seen.follows_data:
                continue
            for base, axis, zero, way in list(seen.turning_points()):
                edge, stride = round(zero), 32 * math.ceil(abs(zero - base[axis] + way) / 32)
                for size in (edge, edge + way * (1 + edge // 8), base[axis] + way * stride):
                    sizes = self.signature.moved(base, {axis: size})
                    key = tuple(sizes.values())
                    if size < 1 or key in tried or len(seen.outcomes) > 1:
                        continue
                    if len(tried) >= _MOST_AIMED_SIZES or not self._is_affordable(sizes):
                        seen.too_far = f"{axis} {edge:,}"
                        break
                    tried.add(key)
                    with suppress(RunError):
                        yield from self._drawn(SIMILAR, sizes)

    def _own(self, batch: Batch) -> Trial:
        sizes = self.signature.sizes_in(array.shape for array in batch.arrays)
        try:
            return replace(self._trial(batch.label, sizes, batch.arrays)[0], samples=batch)
        except RunError as error:
            raise RunError(f"on {batch.label}, {error}", error.source) from error

    def _drawn(self, kind: str, sizes: dict[str, int]) -> list[Trial]:
        """One trial, or none if there is no memory for it."""
        if any(size < min(self.sizes[name], 1) for name, size in sizes.items()):
            raise RunError("an axis would be empty")
        try:
            require_room(self._sides, self.signature.shapes_at(sizes))
            arrays = draw_all(self.signature, sizes, kind, self._rng)
            try:
                return [self._trial(kind, sizes, arrays)[0]]
            except RunError:
                if kind in (SPECIAL, UNUSUAL, EVERY_ID) or not (tame := self._tamed(arrays, sizes)):
                    raise
                return [self._trial(kind, sizes, tame)[0]]
        except TooLarge as error:
            self.too_large.setdefault(_sizes_text(sizes) or kind, error)
            return []

    def _tamed(self, arrays: list[np.ndarray], sizes: dict[str, int]) -> list[np.ndarray] | None:
        """With the example's own integers, for those whose rules the kit doesn't know."""
        shrunk = [size for name, size in sizes.items() if size < self.sizes[name]]
        tame = list(arrays)
        for index, tensor in enumerate(self.signature):
            if tensor.example.dtype.kind == "i" and tensor.role != Role.MASK:
                own = np.resize(tensor.example, arrays[index].shape)
                tame[index] = np.array(own.clip(None, min(shrunk) - 1)) if shrunk else own
        return None if all(map(np.array_equal, tame, arrays)) else tame

    def _trial(
        self, kind: str, sizes: dict[str, int], arrays: list[np.ndarray], finite: bool = False
    ) -> tuple[Trial, bool]:
        """The trial, and whether it is the first to turn some decision."""
        trial = Trial(kind, sizes, arrays, [])
        progress.step(f"Comparing on {trial.label}")
        if len(self._sides) == 1 or not self.made_up:
            return replace(trial, expected=self.reference.run(arrays)), False
        trial.expected, decisions = self.reference.observe(arrays)
        if kind == EXAMPLE:
            self._output_numbers = sum(output.size for output in trial.expected)
            self._not_finite = _not_finite(trial.expected)
        if finite and _not_finite(trial.expected) > self._not_finite:
            raise RunError("runtimes don't agree on where NaN and Inf spread")
        turned = self.reach.add(0, [*decisions, *_responses(trial)], sizes)
        if self.watches_candidate:
            turned |= self.reach.add(1, self._sides[1].decisions(arrays), sizes)
        for index, tensor in enumerate(self.signature):
            if tensor.role == Role.TOKEN_IDS:
                self.ids_tried.setdefault(index, set()).update(arrays[index].ravel().tolist())
        return trial, turned


def _responses(trial: Trial) -> Iterator[Decision]:
    """An output that never changes is a threshold that was never crossed."""
    for index, output in enumerate(trial.expected):
        values = np.unique(output.flat[:: output.size // 64 + 1].astype(str))
        yield Decision(
            ("output", index), "threshold", "", frozenset(values[:2] if output.size else ["empty"])
        )


def _not_finite(outputs: list[np.ndarray]) -> int:
    return sum(int((~np.isfinite(output)).sum()) for output in outputs if output.dtype.kind == "f")


def _relations(signature: Signature, name: str) -> Iterator[Signature]:
    """As it is; then with each other axis following `name`, by the same step or in proportion."""
    yield signature
    for other, size in signature.sizes.items():
        if other not in (name, signature.batch):
            for factor in dict.fromkeys([1, size / max(signature.sizes[name], 1)]):
                yield signature.relating(other, name, factor)


def _sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())


def _sizes_around(size: int) -> list[int]:
    """Larger, smaller and odd first; then those that a model with a stride rule would take."""
    sizes = [size + 32, size // 2, size + 7, size - 32, 2 * size, size + 64, size + 8, size + 1]
    return [other for other in dict.fromkeys([*sizes, size - 1, size + 14]) if other > 0]
