"""Making one trial: knowing the inputs' roles, drawing data, and running the reference on it."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from kit.core import progress
from kit.core.process.memory import Shapes, TooLarge, is_everyday, require_memory
from kit.core.signature import Role, Signature, TensorSpec
from kit.core.size_rules import last_working
from kit.core.specs import shapes_text
from kit.parity.trials import data
from kit.parity.trials.reach import Reach
from kit.parity.trials.samples import Batch
from kit.runtimes.runner import Clue, Decision, RunError, Runner

EXAMPLE = "the example"
_LIGHT_INPUT = 50_000  # numbers per sample, below which more trials cost next to nothing
_LIGHT_WEIGHTS = 20_000_000
_BYTES_TO_MEASURE = 80  # for each number of an output: its error is worked out in float64
_TERM = re.compile(r"(?:(\d+)\*)?(.+)")


@dataclass
class Trial:
    data: str
    sizes: dict[str, int]  # of every dynamic axis
    arrays: list[np.ndarray]
    expected: list[np.ndarray]
    samples: Batch | None = None  # where the data is the user's own

    @property
    def label(self) -> str:
        return f"{self.data} at {sizes_text(self.sizes)}" if self.sizes else self.data


@dataclass
class TrialMaker:
    reference: Runner
    signature: Signature
    made_up: bool = field(default=True, kw_only=True)  # False for the user's own data alone
    # The candidate was just captured from the reference, so it has no decisions of its own.
    is_export: bool = field(default=False, kw_only=True)
    # The only sizes that the candidate was built for: the least, the usual and the most, by axis.
    profile: Mapping[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        self.sizes, self.batch_axis = self.signature.sizes, self.signature.batch
        least = self.profile.get(self.batch_axis or "", (1,))[0]
        self.small = self.sizes | ({self.batch_axis: least} if self.batch_axis else {})
        self.too_large: dict[str, TooLarge] = {}  # by the sizes that were skipped
        self.reach = Reach()
        self.ids_tried: dict[int, set[int]] = {}  # by input
        self.rng = np.random.default_rng(0)
        self.output_numbers = self._not_finite = 0  # on the example
        self._sides = [self.reference]
        require_room(self._sides, self.signature.shapes)

    def other_input(self) -> list[np.ndarray]:
        return data.draw_all(self.signature, self.sizes, data.SIMILAR, np.random.default_rng(2))

    @property
    def weights(self) -> int:
        return max(side.weights for side in self._sides)

    @property
    def is_light(self) -> bool:
        return self.numbers(self.small) < _LIGHT_INPUT and self.weights < _LIGHT_WEIGHTS

    def numbers(self, sizes: Mapping[str, int]) -> int:
        return sum(map(math.prod, self.signature.shapes_at(sizes)))

    def at_some_size(self, kind: str) -> list[Trial] | None:
        """At batch 1 or, if the reference refuses that, at the example's sizes."""
        for sizes in (self.small, self.sizes)[: 1 + (self.small != self.sizes)]:
            with suppress(RunError):
                return self.drawn(kind, sizes)
        return None

    def drawn(self, kind: str, sizes: dict[str, int]) -> list[Trial]:
        """One trial, or none if there is no memory for it."""
        if any(size < min(self.sizes[name], 1) for name, size in sizes.items()):
            raise RunError("an axis would be empty")
        if any(not low <= sizes.get(a, low) <= high for a, (low, _, high) in self.profile.items()):
            raise RunError("the profile leaves that size out")
        try:
            require_room(self._sides, self.signature.shapes_at(sizes))
            arrays = data.draw_all(self.signature, sizes, kind, self.rng)
            try:
                return [self.trial(kind, sizes, arrays)[0]]
            except RunError:
                if kind in data.AIMED or not (tame := self._tamed(arrays, sizes)):
                    raise
                return [self.trial(kind, sizes, tame)[0]]
        except TooLarge as error:
            self.too_large.setdefault(sizes_text(sizes) or kind, error)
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

    def trial(
        self, kind: str, sizes: dict[str, int], arrays: list[np.ndarray], finite: bool = False
    ) -> tuple[Trial, bool]:
        """The trial, and whether it is the first to turn some decision."""
        trial = Trial(kind, sizes, arrays, [])
        progress.step(f"Comparing on {trial.label}")
        if len(self._sides) == 1 or not self.made_up:
            return replace(trial, expected=self.reference.run(arrays)), False
        trial.expected, decisions = self.reference.observe(arrays)
        if kind == EXAMPLE:
            self.output_numbers = sum(output.size for output in trial.expected)
            self._not_finite = _not_finite(trial.expected)
        if finite and _not_finite(trial.expected) > self._not_finite:
            raise RunError("runtimes don't agree on where NaN and Inf spread")
        turned = self.reach.add(0, [*decisions, *_responses(trial)], sizes)
        if not self.is_export:
            turned |= self.reach.add(1, self._sides[1].decisions(arrays), sizes)
        for index, tensor in enumerate(self.signature):
            if tensor.role == Role.TOKEN_IDS:
                self.ids_tried.setdefault(index, set()).update(arrays[index].ravel().tolist())
        return trial, turned


def _responses(trial: Trial) -> Iterator[Decision]:
    """An output that never changes is a threshold that was never crossed."""
    for index, output in enumerate(trial.expected):
        some = np.unique(output.flat[:: output.size // 64 + 1])
        values = (some + 0 if some.dtype.kind == "f" else some).astype(str)  # -0 becomes 0
        yield Decision(
            ("output", index), "threshold", "", frozenset(values[:2] if output.size else ["empty"])
        )


def _not_finite(outputs: list[np.ndarray]) -> int:
    return sum(int((~np.isfinite(output)).sum()) for output in outputs if output.dtype.kind == "f")


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())


def require_room(sides: Sequence[Runner], shapes: Shapes, *, compared: bool = True) -> None:
    """Raises TooLarge. Drawing, each run and measuring take turns, so the largest counts."""
    if is_everyday(shapes):
        return
    footprints = [side.footprint(shapes) for side in sides]
    inputs, outputs = sum(map(math.prod, shapes)), max(found.outputs for found in footprints)
    stages = [found.bytes for found in footprints]
    stages += [inputs * data.BYTES_TO_DRAW, outputs * _BYTES_TO_MEASURE * compared]
    verb = "Comparing" if compared else "Running"
    require_memory(max(stages) + 4 * (inputs + outputs), f"{verb} on {shapes_text(shapes)}")


def completed(signature: Signature, sides: Sequence[Runner]) -> Signature:
    """With what the two sides know about their inputs. The first side is the reference."""
    tensors, clues = [], [side.clues() for side in sides]
    for index, tensor in enumerate(signature):
        takes = partial(_takes, sides[0], signature, index)
        for clue in (known[index] for known in clues if index in known):
            tensor = _looking_up(tensor, clue, takes) if clue.rows else tensor
            tensor = replace(tensor, special=(*tensor.special, *clue.keys))
        tensors.append(_as_index(tensor, signature.sizes.values(), takes))
    return _with_stated_sums(Signature(tensors))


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
