"""A best-first search for arguments that a model accepts.

A guess is better when it gets further into the model. Each failure suggests changes: another
form, type or structure, or a size that makes the two numbers in the error agree.
"""

import heapq
import itertools
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from kit.core import foreign_text
from kit.core.limits import MAX_GUESS_BYTES, MAX_GUESS_ELEMENTS
from kit.core.process.memory import free_memory, is_everyday
from kit.models.calling import trees
from kit.models.calling.arguments import Arguments, dtype_name
from kit.models.calling.borrowing import float_type_of, parameters_of
from kit.models.calling.footprint import rehearse
from kit.models.calling.watch import WatchedCall, WrongRank, watch
from kit.models.probing.guess import (
    Guess,
    Leaf,
    arguments,
    first_guess,
    first_leaf,
    leaves_of,
    replaced,
    stated_leaves,
    usual_leaves,
)

_ATTENTION = (nn.MultiheadAttention, nn.Transformer)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_PATIENCE = 500  # tries in a row that get no further
_LONG_SHOTS = 3  # the last stage of working on a guess
_USUAL_SIZES = (256, 128, 64, 32, 320, 384, 512, 299, 640, 1024, 4096, 16000)


class _Finished(Exception):
    """A guess worked, or the tries or the time ran out."""


@dataclass(eq=False)
class TriedGuess:
    guess: Guess
    outcome: WatchedCall
    asked: list[trees.Path]  # dict keys that were looked for and absent
    layer: Any = None  # the recurrent or attention layer in which it failed

    @property
    def progress(self) -> tuple[int, int]:
        outcome = self.outcome
        keys = len(set(self.asked)) + sum(
            isinstance(k, str) for p, _ in leaves_of(self.guess) for k in p[1:]
        )
        return outcome.weights_met, outcome.lines_reached + 2 * keys

    @property
    def numbers(self) -> list[int]:
        """Those in the error and in the failing operation's shapes."""
        said = foreign_text.numbers_in(self.outcome.reason)
        return [*said, *itertools.chain(*self.outcome.operands)]

    def fails_like(self, other: "TriedGuess") -> bool:
        same_place = self.outcome.weights_met == other.outcome.weights_met
        words = [foreign_text.without_numbers(each.outcome.reason) for each in (self, other)]
        return same_place and words[0] == words[1] and len(self.numbers) == len(other.numbers)


class Search:
    def __init__(self, model: nn.Module, tries: int, deadline: float) -> None:
        self.model, self.tries_left, self.deadline = model, tries, deadline
        self.float_type = dtype_name(float_type_of(model))
        self.tried: dict[str, TriedGuess] = {}
        self.found: TriedGuess | None = None
        self._queue: list[tuple[Any, ...]] = []
        self._order = itertools.count()
        self._batched, self._furthest, self._in_vain = True, (0, 0), 0

    def run(self) -> TriedGuess:
        """The first guess that works, or else the one that got furthest."""
        with suppress(_Finished):
            for self._batched in (True, False):
                self.tried.clear()
                self._begin(first_guess(self.model))
                while self._queue:
                    *_, attempt, stage = heapq.heappop(self._queue)
                    self._expand(attempt, stage)
        return self.found or max(self.tried.values(), key=lambda attempt: attempt.progress)

    def _begin(self, guess: Guess) -> None:
        for path, leaf in leaves_of(guess):
            if "float" in leaf.dtype:
                for stated in stated_leaves(self.model, leaf.dtype):
                    self._try(replaced(guess, path, stated))
                break
        self._try(guess)

    def _try(self, guess: Guess) -> TriedGuess | None:
        if any(math.prod(leaf.shape) > MAX_GUESS_ELEMENTS for _, leaf in leaves_of(guess)):
            return None
        if repr(guess) in self.tried:
            return self.tried[repr(guess)]
        self._in_vain += 1
        is_spent = self.tries_left <= 0 or self._in_vain > _PATIENCE
        if self.tried and (is_spent or time.monotonic() > self.deadline):
            raise _Finished
        self.tries_left -= 1
        if self.tried and not self._is_affordable(guess):
            return None
        attempt = self.tried[repr(guess)] = call_with(self.model, guess, self._batched)
        if attempt.outcome.ok and not any(leaves_of(guess)) and guess:  # a loop over nothing
            attempt.outcome.error = ValueError("the call holds no tensor")
        if attempt.outcome.ok:
            self.found = attempt
            raise _Finished
        if attempt.progress > self._furthest:
            self._furthest, self._in_vain = attempt.progress, 0
        self._push(attempt, 0)
        return attempt

    def _is_affordable(self, guess: Guess) -> bool:
        """A costly guess is run only if it fits, and a call without values doesn't refute it."""
        if is_everyday([leaf.shape for _, leaf in leaves_of(guess)]):
            return True
        form = Arguments.of(self.model, *arguments(self.model, guess))
        found, refuted = rehearse(self.model, form, form.shapes)
        return found.bytes <= MAX_GUESS_BYTES or (not refuted and found.bytes < free_memory())

    def _push(self, attempt: TriedGuess, stage: int) -> None:
        weights, lines = attempt.progress
        wrong_rank = isinstance(attempt.outcome.error, WrongRank)
        # Solving makes many guesses that fail alike. They wait behind everything else.
        peers = sum(other.fails_like(attempt) for other in self.tried.values())
        crowded = stage == 0 and peers > 6
        rank = (crowded, -weights, stage == _LONG_SHOTS, -lines, wrong_rank, next(self._order))
        heapq.heappush(self._queue, (*rank, attempt, stage))

    def _expand(self, attempt: TriedGuess, stage: int) -> None:
        everyone = list(leaves_of(attempt.guess))
        blamed = [item for index, item in enumerate(everyone) if index in attempt.outcome.blamed]
        suspects = blamed[::-1] + [item for item in everyone if item not in blamed]
        if stage < _LONG_SHOTS:
            self._push(attempt, stage + 1)
        steps = (self._direct_answers, self._solved, self._usual_forms, self._long_shots)
        for guess in steps[stage](attempt, suspects):
            better = self._try(guess)
            if stage == 0 and better and better.progress > attempt.progress:
                break

    def _solved(self, attempt: TriedGuess, suspects: list) -> Iterator[Guess]:
        if not isinstance(attempt.outcome.error, WrongRank):
            for path, leaf in suspects:
                alone = [a for a in range(leaf.batched, len(leaf.shape)) if a not in leaf.sides]
                for axes in [leaf.sides] * bool(leaf.sides) + [(a,) for a in reversed(alone)]:
                    if solved := self._solve(attempt, path, leaf, axes):
                        yield solved
                        return

    def _direct_answers(self, attempt: TriedGuess, suspects: list) -> Iterator[Guess]:
        """Changes that the failure all but names."""
        guess, message = attempt.guess, str(attempt.outcome.error)
        for path in attempt.asked[::-1][:3]:
            yield replaced(guess, path, first_leaf(self.model, path[-1]))
        for parameter in parameters_of(self.model):
            if parameter.name not in guess and foreign_text.mentions(message, parameter.name):
                yield guess | {parameter.name: first_leaf(self.model, parameter.name)}
                break
        if isinstance(attempt.layer, _ATTENTION):
            yield _sequences(attempt)
        elif attempt.layer is not None:
            yield from _recurrent_states(attempt, self.float_type)
        for path, leaf in suspects:
            if attempt.outcome.indexed_by_text or foreign_text.wants_dict(message):
                yield from (replaced(guess, path, {}), replaced(guess, path, [{}]))
            if wanted := foreign_text.values_to_unpack(message):
                yield replaced(guess, path, (leaf,) * wanted)
            if foreign_text.is_about_dtype(message):
                for dtype in (self.float_type, "int64", "bool"):
                    yield replaced(guess, path, replace(leaf, dtype=dtype))

    def _usual_forms(self, attempt: TriedGuess, suspects: list) -> Iterator[Guess]:
        guess = attempt.guess
        for path, leaf in suspects:
            forms = usual_leaves(self.model, leaf.dtype)
            if len(leaf.shape) == 2 and leaf.shape[1] != 16:  # keep the width that was found
                forms.insert(0, Leaf((1, 16, leaf.shape[1]), leaf.dtype))
            if "float" not in leaf.dtype:  # an embedding would multiply an image's size
                forms = [form for form in forms if len(form.shape) < 3]
            if any(isinstance(key, int) for key in path):  # an item of a list is one sample
                forms.sort(key=lambda form: form.batched)
            for form in forms:
                yield replaced(guess, path, form)
                yield _with_twins(guess, path, leaf, form)

    def _solve(
        self, attempt: TriedGuess, path: trees.Path, leaf: Leaf, axes: tuple[int, ...]
    ) -> Guess | None:
        """Change some axes until a number that follows them equals a number that doesn't."""

        def at(size: int) -> TriedGuess | None:
            return self._try(replaced(attempt.guess, path, leaf.resized(axes, size)))

        size = leaf.shape[axes[0]]
        other = at(size + (32 if size >= 32 else 5))
        if other is None or not other.fails_like(attempt):
            return None
        pairs = list(zip(attempt.numbers, other.numbers, strict=True))
        moving = next((index for index, (a, b) in enumerate(pairs) if a < b), None)
        if moving is None:
            return None
        have = pairs[moving][0]
        for wanted in sorted({a for a, b in pairs if a == b and a}, reverse=True)[:6]:
            low, high = (size + 1, MAX_GUESS_ELEMENTS) if wanted > have else (1, size - 1)
            guess = wanted if have == size else round(size * (wanted / have) ** (1 / len(axes)))
            for _ in range(20):
                if low > high:
                    break
                guess = min(max(guess, low), high)
                found = at(guess)
                if found and found.progress > attempt.progress:
                    return found.guess
                alike = found is not None and found.fails_like(attempt)
                if found and alike and found.numbers[moving] == wanted:
                    break
                is_over = found and (found.numbers[moving] > wanted if alike else guess > size)
                too_large = found is None or is_over
                low, high = (low, guess - 1) if too_large else (guess + 1, high)
                guess = min((low + high) // 2, 2 * low)
        return None

    def _long_shots(self, attempt: TriedGuess, suspects: list) -> Iterator[Guess]:
        guess, message = attempt.guess, str(attempt.outcome.error)
        shapes = foreign_text.shapes_in(message) + attempt.outcome.operands
        for path, leaf in suspects:
            for side in leaf.sides:
                self._solve(attempt, path, leaf, (side,))
            for size in _USUAL_SIZES if len(leaf.shape) > 1 else ():
                yield _with_twins(
                    guess, path, leaf, leaf.resized(leaf.sides or (len(leaf.shape) - 1,), size)
                )
            for shape in shapes + [other.shape[:n] for _, other in suspects for n in (2, 5)]:
                if all(shape):
                    yield replaced(guess, path, Leaf(shape, leaf.dtype))
            if len(leaf.shape) == 4:
                yield replaced(guess, path, Leaf((*leaf.shape[:2], 1, 1), leaf.dtype))
            if len(path) == 1:
                yield from (replaced(guess, path, [leaf] * n) for n in (1, 2, 3, 4))
                yield replaced(guess, path, 1)
        for name, tree in guess.items():
            if isinstance(tree, list | tuple) and 0 < len(tree) < 6:
                yield guess | {name: type(tree)([*tree, tree[-1]])}
        optional = [p.name for p in parameters_of(self.model) if p.default is None]
        for name in [name for name in optional if name not in guess][:3]:
            yield guess | {name: first_leaf(self.model, name)}


def call_with(model: nn.Module, guess: Guess, batched: bool = False) -> TriedGuess:
    asked: list[trees.Path] = []
    args, kwargs = arguments(model, guess, asked)
    tensors = trees.tensors((args, kwargs))
    outcome = watch(model, tensors, partial(model, *args, **kwargs), batched)
    attempt = TriedGuess(guess, outcome, asked)
    if outcome.error:
        attempt.layer = _failing_layer(outcome.error)
        outcome.release()
    return attempt


def _failing_layer(error: Exception) -> Any:
    """Apart from the caller, whose frame would otherwise be in a cycle with these."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((o for o in owners[::-1] if isinstance(o, _RECURRENT + _ATTENTION)), None)


def _with_twins(guess: Guess, path: trees.Path, leaf: Leaf, new: Leaf) -> Guess:
    """Change every input that is like this one, as two frames or ids and their mask are."""
    for other_path, other in list(leaves_of(guess)):
        if other_path == path or other == leaf:
            guess = replaced(guess, other_path, new)
    return guess


def _sequences(attempt: TriedGuess) -> Guess:
    """Attention checks all its inputs at once, so no change to one alone gets any further."""
    layer, guess = attempt.layer, attempt.guess
    width = layer.d_model if isinstance(layer, nn.Transformer) else layer.embed_dim
    shape = (1, 16, width) if layer.batch_first else (16, 1, width)
    for path, leaf in list(leaves_of(guess)):
        if "float" in leaf.dtype:
            guess = replaced(guess, path, Leaf(shape, leaf.dtype))
    return guess


def _recurrent_states(attempt: TriedGuess, dtype: str) -> Iterator[Guess]:
    """Later arguments as the state that the recurrent layer asks for."""
    layer, guess = attempt.layer, attempt.guess
    (path, first), *_ = leaves_of(guess)
    lead: tuple[int, ...] = (1,)
    if isinstance(layer, nn.RNNBase):
        lead = (layer.num_layers * (1 + layer.bidirectional), 1)
        steps = (1, 16) if layer.batch_first else (16, 1)
        sequence = (*steps, layer.input_size) if "float" in first.dtype else steps
        starts = [replaced(guess, path, Leaf(sequence, first.dtype)), guess]
    else:
        step = Leaf((1, layer.input_size), dtype) if "float" in first.dtype else first
        starts = [replaced(guess, path, step), guess]
    cell = Leaf((*lead, layer.hidden_size), dtype)
    hidden = Leaf((*lead, getattr(layer, "proj_size", 0) or layer.hidden_size), dtype)
    later = list(guess)[1:]
    for start in starts:
        yield start
        for name, state in itertools.product(later, (hidden, (hidden, cell))):
            yield start | {name: state}
        for name, following in itertools.pairwise(later):
            yield start | {name: hidden, following: cell}
