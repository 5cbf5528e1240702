"""Other values for any attribute, going by its type and by what the operator's schema says."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations
from typing import Any

from onnx import AttributeProto, helper

from kit.diagnosis.causes.number_lists import Pairs, swapped_at, variants
from kit.graph.shapes.facts import Fact
from kit.graph.shapes.program import Step

Values = Iterator[tuple[float, Any]]  # each with how unlikely a slip from it is
_WORD = re.compile(
    r"""["'`](\w+)["'`]|\b([A-Z_]{5,})\b|(\w+) ?\(default\)|(\w+)(?:,| or )|(\w+)\.$"""
)
_TYPES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")
_FLAGS = ("keepdims", "transA", "transB")  # those that are often set wrongly


def other_values(
    step: Step, facts: Sequence[Fact], pairs: Pairs
) -> Iterator[tuple[float, str, Any]]:
    """How unlikely, which attribute, and its value. None removes it."""
    schema = step.schema
    stated = {a.name: helper.get_attribute_value(a) for a in step.node.attribute if a.type}
    known = schema.attributes if schema else {}
    for name in sorted({*stated, *known} - {*_TYPES}):
        formal, old = known.get(name), stated.get(name)
        if schema and not formal:
            yield 1, name, None
            continue
        if name in stated and formal and not (formal.required or formal.default_value.type):
            yield 1.4, name, None
        default = None
        if formal and formal.default_value.type:
            default = helper.get_attribute_value(formal.default_value)
        old = default if old is None else old
        kind = formal.type.value if formal else helper.make_attribute(name, old or 0).type
        if kind == AttributeProto.INT:
            values = _integers(step, name, old, default, facts)
        elif kind == AttributeProto.STRING and isinstance(old, bytes):
            values = _words(name, old.decode(errors="replace"), formal and formal.description)
        elif kind in (AttributeProto.INTS, AttributeProto.FLOATS) and isinstance(old, list):
            values = variants(step.op, name, old, facts[0], pairs)
        else:
            continue
        yield from ((effort, name, value) for effort, value in values)


def _integers(step: Step, name: str, old: Any, default: Any, facts: Sequence[Fact]) -> Values:
    rank = len(facts[0].shape or ())
    if name.endswith("axis") or name == "batch_dims":
        yield from ((1.2, axis) for axis in range(rank + (step.op in ("Flatten", "OneHot"))))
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
