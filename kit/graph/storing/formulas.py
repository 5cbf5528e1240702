"""Writing a size as a formula of the free axes, from its values at sample sizes."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

Series = tuple[int, ...]
_STRIDES = (*range(1, 17), 32, 64, 128)


class Formulas:
    """`samples[0]` is the base. Some of the others differ from it in one axis alone."""

    def __init__(self, samples: Sequence[Mapping[str, int]]) -> None:
        base = samples[0]
        self._axes = {name: tuple(sample[name] for sample in samples) for name in base}
        self._alone = {
            name: [i for i, s in enumerate(samples) if {**s, name: base[name]} == base]
            for name in base
        }
        self._found: dict[Series, int | str | None] = {}

    def fit(self, series: Series) -> int | str | None:
        if series not in self._found:
            self._found[series] = series[0] if len(set(series)) == 1 else self._formula(series)
        return self._found[series]

    def axes_behind(self, series: Series) -> list[str]:
        return [name for name, at in self._alone.items() if len({series[i] for i in at}) > 1]

    def _formula(self, series: Series) -> str | None:
        behind = self.axes_behind(series)
        if len(behind) > 1:
            return self._product(series, behind) or self._sum(series, behind)
        fits = (_stepped(name, self._axes[name], series) for name in behind or self._axes)
        return next(filter(None, fits), None)

    def _product(self, series: Series, names: list[str]) -> str | None:
        terms, products = [], [1] * len(series)
        for name in names:
            sizes = tuple(self._axes[name][i] for i in self._alone[name])
            values = tuple(series[i] for i in self._alone[name])
            if len(set(map(Fraction, values, sizes))) == 1:
                term, factors = name, self._axes[name]
            else:
                common = math.gcd(*values)
                reduced = tuple(value // common for value in values)
                table = dict(zip(sizes, reduced, strict=True))
                term = _stepped(name, sizes, reduced) or ""
                factors = tuple(table.get(size, 0) for size in self._axes[name])
            if not term or 0 in factors:
                return None
            terms.append(_grouped(term))
            products = [a * b for a, b in zip(products, factors, strict=True)]
        ratio, *others = set(map(Fraction, series, products))
        if others:
            return None
        text = _times(ratio.numerator, "*".join(terms))
        return text if ratio.denominator == 1 else f"{text}//{ratio.denominator}"

    def _sum(self, series: Series, names: list[str]) -> str | None:
        terms, rest = [], list(series)
        for name in names:
            sizes = self._axes[name]
            other = next(i for i in self._alone[name] if sizes[i] != sizes[0])
            slope = (series[other] - series[0]) // (sizes[other] - sizes[0])
            rest = [value - slope * size for value, size in zip(rest, sizes, strict=True)]
            terms.append(_times(slope, _grouped(name)))
        return _plus("+".join(terms).replace("+-", "-"), rest[0]) if len(set(rest)) == 1 else None


def _stepped(name: str, sizes: Series, values: Series) -> str | None:
    """scale*((name+shift)//stride)+offset, if the samples leave no doubt about the numbers."""
    if sizes == values:
        return name
    if len(set(sizes)) < 3:
        return None
    name = _grouped(name)
    (low, at_low), *_, (high, at_high) = pairs = sorted(zip(sizes, values, strict=True))
    for stride in _STRIDES:
        fits = []
        exact = all(size % stride == 0 for size in sizes)  # then the graph takes no other sizes
        for shift in range(1 if exact else stride):
            steps = (high + shift) // stride - (low + shift) // stride
            scale = (at_high - at_low) // steps if steps else 0
            offset = at_low - scale * ((low + shift) // stride)
            if scale > 0 and all(scale * ((x + shift) // stride) + offset == y for x, y in pairs):
                fits.append((scale, shift, offset))
        if len(fits) > 1:
            return None
        for scale, shift, offset in fits:
            if stride == 1:
                return _plus(_times(scale, name), offset)
            if scale == 1:
                return f"{_grouped(_plus(name, shift + offset * stride), name)}//{stride}"
            return _plus(f"{scale}*({_grouped(_plus(name, shift), name)}//{stride})", offset)
    return None


def _grouped(text: str, already: str = "") -> str:
    return text if text.isidentifier() or text == already else f"({text})"


def _times(factor: int, text: str) -> str:
    return text if factor == 1 else f"{factor}*{text}"


def _plus(text: str, number: int) -> str:
    return f"{text}{number:+}" if number else text
