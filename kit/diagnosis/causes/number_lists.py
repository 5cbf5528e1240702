"""The near neighbours of a list of numbers, such as a Reshape's target or a Resize's scales."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import Any

from kit.graph.shapes.facts import Fact

Pairs = Sequence[tuple[int, int]]  # sizes that clash
LAYOUTS: dict[int, list[tuple[int, ...]]] = {
    3: [(0, 2, 1)],
    4: [(0, 3, 1, 2), (0, 2, 3, 1)],
    5: [(0, 4, 1, 2, 3)],
}
_MAX_SIZE = 2**31  # beyond it, a number means "to the end"
_TO_THE_END = 2**63 - 1


def swapped_at(numbers: Sequence[Any], a: int, b: int) -> list[Any]:
    swapped = list(numbers)
    swapped[a], swapped[b] = swapped[b], swapped[a]
    return swapped


def variants(
    op: str, role: str, numbers: Sequence[Any], data: Fact, pairs: Pairs
) -> Iterator[tuple[float, list[Any]]]:
    """A list with one number changed, or the last two together, or in another order."""
    numbers, count = list(numbers), len(numbers)
    shape = [size for size in data.shape or () if size]
    if count > 12:
        return
    if role == "axes":
        for length in {count, 1, 2}:
            yield from (
                (1.3 + 0.4 * (length != count), list(c))
                for c in combinations(range(len(shape) + (op == "Unsqueeze") * length), length)
            )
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
            loose = role == "shape" and new in (0, -1)
            changed = [new if index in place else n for index, n in enumerate(numbers)]
            yield (
                1.5 + 0.1 * len(place) + 0.2 * loose + 0.2 * (old in (0, -1) and role == "shape"),
                changed,
            )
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
    least = {"pads": 0, "split": 1, "sizes": 1, "repeats": 1, "steps": 1, "shape": -1}
    return [n for n in dict.fromkeys(found) if n != old and n >= least.get(role, -_TO_THE_END)]
