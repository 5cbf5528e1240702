"""Choosing the inputs on which two sides are compared, and running the reference on them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from kit.core import progress
from kit.core.process.memory import TooLarge
from kit.core.signature import Role, Signature
from kit.parity.trials.data import NEGATIVE, PHOTO, POSITIVE, SIMILAR, draw_all
from kit.parity.trials.room import require_room
from kit.parity.trials.samples import Batch
from kit.runtimes.runner import RunError, Runner

EXAMPLE = "the example"
_LIGHT_INPUT = 50_000  # numbers per sample, below which more trials cost next to nothing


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
    also_on: Sequence[tuple[str, list[np.ndarray]]] = ()  # and data, with its label
    brief: bool = False  # less new data, when every layer will be compared as well
    own_data: Iterable[Batch] = ()
    made_up: bool = True  # False for the own data alone
    # Axes at which the reference took no second size, each with what it said.
    stuck: dict[str, RunError] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sizes, self.batch_axis = self.signature.sizes, self.signature.batch
        self.too_large: dict[str, TooLarge] = {}  # by the sizes that were skipped
        self._rng = np.random.default_rng(0)
        self._sides = [self.reference]
        require_room(self._sides, self.signature.shapes)

    def against(self, candidate: Runner) -> Iterator[Trial]:
        """The trials for which both sides have the memory. Raises TooLarge for the example."""
        self._sides = [self.reference, candidate]
        require_room(self._sides, self.signature.shapes)
        return iter(self)

    def __iter__(self) -> Iterator[Trial]:
        if self.made_up:
            yield from self._made_up()
        yield from map(self._own, self.own_data)

    def _made_up(self) -> Iterator[Trial]:
        yield self._trial(EXAMPLE, self.sizes, self.signature.examples)
        batch = self.batch_axis
        small = self.sizes | ({batch: 1} if batch else {})
        light = sum(map(math.prod, self.signature.shapes_at(small))) < _LIGHT_INPUT
        kinds = [SIMILAR, *[NEGATIVE] * any(t.is_float for t in self.signature), POSITIVE]
        kinds += [PHOTO] * (self._lifelike == PHOTO)
        if self.brief and not light:  # it takes two inputs of one size to see the output respond
            kinds = kinds[: 1 if small == self.sizes else 2]
        for kind in kinds + [SIMILAR] * (3 if light else 0):
            try:
                yield from self._drawn(kind, small)
            except RunError:
                yield from self._if_taken(kind, self.sizes if small != self.sizes else None)
        if batch:
            yield from self._other_sizes(batch, [2, 3, 5, 8, 4], 4 if light else 2, self.sizes)
        others = [name for name in self.sizes if name != batch]
        for name in others:
            yield from self._other_sizes(name, _sizes_around(self.sizes[name]), 3, small)
        if others and len(self.sizes) > 1:
            together = {name: 2 * size for name, size in small.items()}
            if trials := list(self._if_taken(self._lifelike, together)):
                self.stuck = {name: error for name, error in self.stuck.items() if name == batch}
                yield from trials
        for sizes in self.also_at:
            with suppress(RunError):
                yield from self._drawn(SIMILAR, small | dict(sizes))
        for label, arrays in self.also_on:
            yield self._trial(label, self.sizes, arrays)

    def _own(self, batch: Batch) -> Trial:
        sizes = self.signature.sizes_in(array.shape for array in batch.arrays)
        try:
            return replace(self._trial(batch.label, sizes, batch.arrays), samples=batch)
        except RunError as error:
            raise RunError(f"on {batch.label}, {error}", error.source) from error

    @property
    def _lifelike(self) -> str:
        return PHOTO if any(t.role == Role.IMAGE for t in self.signature) else SIMILAR

    def _other_sizes(
        self, name: str, candidates: list[int], wanted: int, base: dict[str, int]
    ) -> Iterator[Trial]:
        refusals, taken = [], set[int]()
        for size in candidates:
            kind = SIMILAR if name == self.batch_axis else self._lifelike
            try:
                trials = self._drawn(kind, base | {name: size})
            except RunError as error:
                refusals.append(RunError(f"at {name} {size}: {error}", error.source))
                continue
            yield from trials
            taken.update(trial.sizes[name] for trial in trials)
            if len(taken) == wanted:
                break
        if refusals and not taken - {self.sizes[name]}:
            self.stuck[name] = refusals[0]

    def _if_taken(self, kind: str, sizes: dict[str, int] | None) -> Iterator[Trial]:
        try:
            if sizes is not None:
                yield from self._drawn(kind, sizes)
        except RunError:
            self.refused.append(Trial(kind, sizes or {}, [], []).label)

    def _drawn(self, kind: str, sizes: dict[str, int]) -> list[Trial]:
        """One trial, or none if there is no memory for it."""
        try:
            require_room(self._sides, self.signature.shapes_at(sizes))
            return [self._trial(kind, sizes, draw_all(self.signature, sizes, kind, self._rng))]
        except TooLarge as error:
            self.too_large.setdefault(_sizes_text(sizes) or kind, error)
            return []

    def _trial(self, kind: str, sizes: dict[str, int], arrays: list[np.ndarray]) -> Trial:
        trial = Trial(kind, sizes, arrays, [])
        progress.step(f"Comparing on {trial.label}")
        trial.expected = self.reference.run(arrays)
        return trial


def _sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())


def _sizes_around(size: int) -> list[int]:
    """Larger, smaller and odd first; then those that a model with a stride rule would take."""
    sizes = [size + 32, size // 2, size + 7, size - 32, 2 * size, size + 64, size + 8, size + 1]
    return [other for other in dict.fromkeys([*sizes, size - 1, size + 14]) if other > 0]
