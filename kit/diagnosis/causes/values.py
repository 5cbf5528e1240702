"""Other values for a node's settings, going by their types and by the operator's schema."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations, pairwise, permutations
from typing import Any

from onnx import AttributeProto, helper

from kit.graph.shapes.facts import Fact
from kit.graph.shapes.program import Step
from kit.graph.walk import attributes_of

Pairs = Sequence[tuple[int, int]]  # sizes that clash
Values = Iterator[tuple[float, Any]]  # each with how unlikely a slip from it is
LAYOUTS: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 2, 1)],
    4: [(0, 3, 1, 2), (0, 2, 3, 1)],
    5: [(0, 4, 1, 2, 3)],
}
_MAX_SIZE = 2**31  # beyond it, a number means "to the end"
_TO_THE_END = 2**63 - 1
_WORD = re.compile(
    r"""["'`](\w+)["'`]|\b([A-Z_]{5,})\b|(\w+) ?\(default\)|(\w+)(?:,| or )|(\w+)\.$"""
)
_TYPES = {"to", "dtype", "output_dtype", "output_datatype", "stash_type"}
_FLAGS = ("keepdims", "transA", "transB")  # those that are often set wrongly


def swapped_at(numbers: Sequence[Any], a: int, b: int) -> list[Any]:
    swapped = list(numbers)
    swapped[a], swapped[b] = swapped[b], swapped[a]
    return swapped


def other_values(step: Step, name: str, facts: Sequence[Fact], pairs: Pairs) -> Values:
    """For one attribute. None removes it."""
    formal = step.schema.attributes.get(name) if step.schema else None
    usual = formal and formal.default_value.type
    default = helper.get_attribute_value(formal.default_value) if formal and usual else None
    old, rank = attributes_of(step.node).get(name, default), len(facts[0].shape or ())
    if step.schema and not formal:
        yield 1, None
        return
    if old is not None and formal and not (formal.required or usual):
        yield 1.4, None
    if name == "perm":
        now = step.attributes.get("perm") or list(range(rank))[::-1]
        swaps = [swapped_at(now, a, b) for a, b in combinations(range(len(now)), 2)]
        perms = map(list, permutations(range(rank))) if rank <= 5 else swaps
        yield from ((1.3 - 0.2 * (perm in swaps), perm) for perm in perms)
    elif formal.type.value == AttributeProto.INT if formal else isinstance(old, int):
        yield from () if name in _TYPES else _integers(step, name, old, default, facts)
    elif isinstance(old, bytes):
        yield from _words(name, old.decode(errors="replace"), formal and formal.description)
    elif isinstance(old, list) and all(isinstance(number, int | float) for number in old):
        yield from variants(step.op, name, old, facts[0], pairs)


def _integers(step: Step, name: str, old: Any, default: Any, facts: Sequence[Fact]) -> Values:
    rank = len(facts[0].shape or ())
    if name.endswith("axis") or name in ("batch_dims", "start", "end"):
        is_between = step.op in ("Flatten", "OneHot", "Shape")  # so it may follow the last axis
        yield from ((1.2, axis) for axis in range(rank + is_between))
    elif default in (0, 1) and name != "group":
        yield from ((0.8 if name in _FLAGS else 1.2, flag) for flag in (0, 1))
    else:
        sizes = [size for fact in facts for size in fact.shape or () if size]
        near = [old * 2, old // 2, old + 1, old - 1, -old] if isinstance(old, int) else []
        counts = dict.fromkeys([len(step.outputs), *near, *sizes, 1, 2, 3, 4, 8])
        yield from ((1.2, number) for number in counts if number > 0)


def _words(name: str, old: str, description: str | None) -> Values:
    if name == "equation":
        yield from ((1.2, equation) for equation in _equations(old.replace(" ", "")))
        return
    for word in dict.fromkeys("".join(found) for found in _WORD.findall(description or "")):
        if word not in (old, name):
            misspelt = SequenceMatcher(None, old.lower(), word.lower()).ratio() > 0.8
            yield 0.5 if misspelt else 1.3, word


def _equations(old: str) -> Iterator[str]:
    """With two letters of one term swapped, or one letter changed or left out."""
    letters = sorted(set(filter(str.isalpha, old)))
    for term in re.finditer("[a-zA-Z]+", old):
        places = range(*term.span())
        yield from ("".join(swapped_at(old, a, b)) for a, b in combinations(places, 2))
        for at in places:
            others = ("", *(letter for letter in letters if letter not in term[0]))
            yield from (old[:at] + letter + old[at + 1 :] for letter in others)


def variants(op: str, role: str, numbers: Sequence[Any], data: Fact, pairs: Pairs) -> Values:
    """A list with one number changed, or the last two together, or in another order."""
    numbers, count = list(numbers), len(numbers)
    shape = [size for size in data.shape or () if size]
    if count > 12:
        return
    if role == "axes":
        for length in {count, 1, 2}:
            axes = combinations(range(len(shape) + (op == "Unsqueeze") * length), length)
            yield from ((1.3 + 0.4 * (length != count), list(some)) for some in axes)
        return
    places: list[tuple[int, ...]] = [(index,) for index in range(count)]
    places += [(count - 2, count - 1)] * (count > 1)
    if role == "pads":
        half = count // 2
        places += [(i, i + half) for i in range(half)] + [(half - 2, half - 1)]
        places += [(half - 2, half - 1, count - 2, count - 1)] * (half > 1)
        interleaved = numbers[::2] + numbers[1::2]  # as PyTorch and NumPy write them
        yield from ((1.2, interleaved), (1.2, numbers[-2::-2] + numbers[::-2]))
    for place in places:
        old = numbers[place[0]]
        for new in _other_numbers(role, old, shape, pairs):
            loose = sum(n in (0, -1) for n in (old, new)) if role == "shape" else 0
            changed = [new if index in place else n for index, n in enumerate(numbers)]
            yield 1.5 + 0.1 * len(place) + 0.2 * loose, changed
    parts = 2 if role == "pads" else 1
    for perm in LAYOUTS.get(count // parts, ()):
        yield 1.2, [numbers[part * len(perm) + axis] for part in range(parts) for axis in perm]
    for a, b in combinations(range(count), 2) if count <= 6 else ():
        yield 1.5, swapped_at(numbers, a, b)
    if role in ("sizes", "shape") and count > 2:
        for last, before in pairwise(pairs):
            yield from ((1.7, [*numbers[:-2], before[side], last[side]]) for side in (0, 1))


def _other_numbers(role: str, old: Any, shape: list[int], pairs: Pairs) -> list[Any]:
    both_ways = [pair for a, b in pairs for pair in ((a, b), (b, a))]
    if isinstance(old, float):
        ratios = (old * a / b for a, b in both_ways)
        found = [1.0, 2.0, 4.0, 8.0, 0.5, *(r for r in ratios if (r * 4).is_integer())]
        return [number for number in dict.fromkeys(found) if number != old]
    if abs(old) >= _MAX_SIZE:
        return [-1, -old]
    found = [old * a // b for a, b in both_ways if old * a % b == 0]
    found += [old + (a - b) // part for a, b in both_ways for part in (1, 2) if abs(a - b) < 4096]
    found += [old - 1, old + 1, old * 2, old // 2, 0, 1]
    if role != "pads":
        found += [*shape, *(a for a, _ in both_ways), -1]
    found += [-_TO_THE_END, _TO_THE_END] * (role == "ends")
    least = {"pads": 0, "split": 1, "sizes": 1, "repeats": 1, "steps": -1, "shape": -1}
    return [n for n in dict.fromkeys(found) if n != old and n >= least.get(role, -_TO_THE_END)]
