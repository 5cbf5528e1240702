"""Input specs: `[name:]shape[:type]`, with the shape written in any of the usual ways."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from kit.core.datafiles import DATA_SUFFIXES, read_arrays
from kit.core.errors import KitError, did_you_mean
from kit.core.files import as_path, existing_file, unquote
from kit.core.limits import MAX_ELEMENTS, MAX_SPEC_CHARACTERS

DTYPES = ["float32", "float16", "float64", "bfloat16", "bool"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8)]
_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "long": "int64"}
_ALIASES |= {"int": "int32", "bf16": "bfloat16", "boolean": "bool"}
_ALIASES |= {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
_ALIASES |= {"i32": "int32", "i64": "int64", "i8": "int8", "u8": "uint8"}
_WRAPPER = re.compile(r"(?:shape\s*=\s*)?(?:torch\.Size|torch\.randn?|tuple)?\s*[(\[](.*)[)\]]")
_AXIS = re.compile(r"(?:([^\W\d]\w*)=)?(\d{1,18})|([^\W\d]\w*)|-1|\?", re.ASCII)
_LED = re.compile(r"([^\W\d][\w./]*) ?(\[.*\])")  # Netron's float32[1,3], OpenVINO's images[1,3]
_LAST_WORD = re.compile(r"[ ,](?:dtype ?= ?)?([A-Za-z.]+\d*)$")
_TYPE_WORD = re.compile(r"(?!scalar$|.*x\d)[A-Za-z.]+\d*")
_THOUSANDS = re.compile(r"(?:[\dA-Z?] ?| )[xX×✕*] ?(\d{1,3}[, ]\d{3})(?!\d)")
_EXAMPLES = "Write it like 1x3x224x224, N,3,224,224 or images:1x3x640x640:float16."


@dataclass(frozen=True, eq=False)
class InputSpec:
    """One input. A size of None is left to the model or the file."""

    shape: tuple[int | None, ...]
    name: str | None = None
    dtype: str | None = None
    axes: dict[int, str] = field(default_factory=dict)  # the axes that were given a name
    data: np.ndarray | None = None
    picture: bool = False  # `data` is height x width x RGB, still to be fitted to the input


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "?"
    sizes = ["?" if size is None else str(size) for size in shape]
    plain = all(size.isdigit() for size in sizes)
    return ("x" if plain else " x ").join(sizes) or "scalar"


def shapes_text(shapes: Iterable[Any]) -> str:
    return ", ".join(map(shape_text, shapes))


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        excess = f"holds more than {MAX_ELEMENTS:,} numbers, which is the limit"
        raise KitError(f"An input of {shape_text(shape):.80} {excess}. Is a size mistyped?")


def _dtype_named(text: str) -> str | None:
    name = re.sub(r"^(torch|np|numpy)\.", "", text.strip().lower())
    return name if name in DTYPES else _ALIASES.get(name)


def is_shape(value: Any) -> bool:
    """True for a tuple such as (1, 3, 224, 224) or ("N", 3, 224, 224)."""

    def is_axis(item: Any) -> bool:
        named = isinstance(item, str) and _AXIS.fullmatch(item) and not re.search(r"\dx", item)
        number = isinstance(item, Integral) and not isinstance(item, bool)
        return bool(named) or item is None or number

    return isinstance(value, tuple | list) and bool(value) and all(map(is_axis, value))


def parse_specs(inputs: Any) -> list[InputSpec]:
    """Read text, a shape, an array, a data file, or a list or dict of those."""
    if isinstance(inputs, Mapping):
        return [_one_named(str(name), value) for name, value in inputs.items()]
    if isinstance(inputs, Path):
        arrays, picture = read_arrays(existing_file(inputs))
        return [
            InputSpec(a.shape, name, None if picture else a.dtype.name, {}, a, picture)
            for name, a in arrays
        ]
    if isinstance(inputs, str):
        return _from_text(inputs)
    if is_shape(inputs):
        return [_from_axes([str(axis) for axis in inputs], str(tuple(inputs)))]
    if isinstance(inputs, tuple | list) and inputs:
        return [spec for item in inputs for spec in parse_specs(item)]
    if hasattr(inputs, "detach"):
        inputs = inputs.detach().cpu().numpy()
    if isinstance(inputs, np.ndarray | np.generic):
        return [InputSpec(inputs.shape, dtype=inputs.dtype.name, data=np.asarray(inputs))]
    raise KitError(f"{inputs!r:.60} is no shape, array or data file. {_EXAMPLES}")


def _one_named(name: str, value: Any) -> InputSpec:
    specs = [InputSpec(())] if isinstance(value, tuple) and not value else parse_specs(value)
    if len(specs) != 1:
        raise KitError(f"The input {name!r} was given {len(specs)} shapes. It takes one.")
    return replace(specs[0], name=name)


def _from_text(text: str) -> list[InputSpec]:
    text = unquote(text)
    pieces = [piece for piece in re.split(r"[;\n]", text) if piece.strip()]
    if len(pieces) > 1 and not _is_file(text):
        return [spec for piece in pieces for spec in _from_text(piece)]
    if len(text) > MAX_SPEC_CHARACTERS or "\0" in text:
        raise KitError(f"{text[:30]!r}... is no shape and no data file. {_EXAMPLES}")
    if as_path(text).suffix.lower() in DATA_SUFFIXES:
        named = re.fullmatch(r"([^:=]{2,}|[^:=](?=.[^\\/]))[:=](.+)", text)  # C:\ is no name
        if named and not _is_file(text):
            return [_one_named(named[1].strip(), as_path(named[2]))]
        return parse_specs(as_path(text))
    if raised := re.search("[²³¹⁰⁴-⁹₀-₉]", text):  # it would be read as one more digit
        raise KitError(f"Can't read the {raised[0]} in the input {text!r}. {_EXAMPLES}")
    clean = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    clean = re.sub("[\u200b\ufeff]", "", " ".join(clean.split())).strip().rstrip(";")
    return [_from_spec(piece.strip()) for piece in _split_inputs(clean)]


def _is_file(text: str) -> bool:
    return "\0" not in text and os.path.isfile(as_path(text))  # noqa: PTH113 (never raises)


def _split_inputs(text: str) -> list[str]:
    """Part inputs that share a line: `a:1x3,b:1x4`, `1x3 1x4` or `(1, 3), (1, 4)`."""
    if nested := re.fullmatch(r"[(\[]\s*([(\[].*[)\]]),?\s*[)\]]", text):
        text = nested[1]
    between_named = r"(?<![:\s,])[\s,]+(?=[^\s,:\d][^\s,:]*:(?!\s*[a-z.]+\d*(?:$|[\s,]+\S+:)))"
    between_brackets = r"(?<=[)\]])\s*,?\s*(?=[(\[]|torch\.)"
    pieces = re.split(between_brackets, text)
    pieces = [part for piece in pieces for part in _split_if(between_named, piece, ":")]
    return [part for piece in pieces for part in _split_if(r"[\s,]+", piece, r"\w[x×*]\w")]


def _split_if(separator: str, text: str, each_holds: str) -> list[str]:
    parts = re.split(separator, text)
    return parts if all(re.search(each_holds, part) for part in parts) else [text]


def _from_spec(text: str) -> InputSpec:
    *parts, body = text.split(":")
    body, dtype = body.strip(), None
    if parts and (dtype := _dtype_named(body)):
        body = parts.pop().strip()
    elif parts and _TYPE_WORD.fullmatch(body) and re.search(r"\d", parts[-1]):
        raise KitError(f"{body!r} in {text!r} is no type.{did_you_mean(body, DTYPES)}")
    name = unquote(":".join(parts)) or None
    if (led := _LED.fullmatch(body)) and not _WRAPPER.fullmatch(body):
        body, stated = led[2], _dtype_named(led[1])
        name, dtype = (name, dtype or stated) if stated else (name or led[1], dtype)
    while True:
        # A type after a space or a comma, as in `1x3 float16`, is no name of an axis.
        if not dtype and (last := _LAST_WORD.search(body)) and (dtype := _dtype_named(last[1])):
            body = body[: last.start()].rstrip(", ")
        if not (wrapped := _WRAPPER.fullmatch(body)):
            break
        body = wrapped[1].strip()
    if grouped := _THOUSANDS.search(body):
        raise KitError(
            f"In the input {text!r}, {grouped[1]} may be one size or two. Put an x between "
            "sizes, and nothing between thousands."
        )
    if body == "scalar" or (not body and "(" in text):
        return InputSpec((), name, dtype)
    return replace(_from_axes(_split_axes(body), text), name=name, dtype=dtype)


def _split_axes(body: str) -> list[str]:
    """An x parts two axes, unless commas or spaces do: then it may be a letter of `max_len`."""
    body = re.sub(r"""(\d['"]+(?=\d))|['"]""", r"\1", body)  # dropping a quote joins no digits
    body = re.sub(r"\s*=\s*", "=", body).strip().rstrip(",")
    body = re.sub(r"\s+[xX]\s+|\s*[×✕*]\s*", ",", body)
    if not re.search(r"[\s,]", body):
        return re.split(r"(?<=[\d?])[xX]|[xX](?=[-\d?])|(?<=[A-Z])x(?=[A-Z])", body)
    return re.split(r"\s*,\s*|\s+", re.sub(r"(?<=\d)\s*[xX]\s*(?=\d)", ",", body))


def _from_axes(words: list[str], text: str) -> InputSpec:
    shape: list[int | None] = []
    axes = {}
    for index, word in enumerate(words):
        if not (axis := _AXIS.fullmatch(word)):
            problem = f"{word!r} is no size" if word else "a size is missing"
            raise KitError(f"Can't read the input {text!r}: {problem}. {_EXAMPLES}")
        size = int(axis[2]) if axis[2] else None
        if size == 0:
            raise KitError(f"Axis {index} of {text!r} is 0. Every size must be at least 1.")
        if size and axis[2].startswith("0"):
            raise KitError(f"In the input {text!r}, a size starts with 0. Write 1024, not 1,024.")
        if (name := axis[1] or axis[3]) and name != "None":
            axes[index] = name
        elif size is None:
            axes[index] = f"axis{index}" if index else "batch"
        shape.append(size)
    if len(shape) == 1 and shape[0] is None and words[0] == text:
        raise KitError(f"{text!r} is no shape and no data file. {_EXAMPLES}")
    check_size([size or 1 for size in shape])
    return InputSpec(tuple(shape), axes=axes)


def match_names(specs: list[InputSpec], names: Sequence[str], owner: str) -> dict[str, InputSpec]:
    """Give each spec an input: its own by name, else the next one that is free."""
    if len(specs) > len(names):
        raise KitError(f"{len(specs)} inputs were given, and {owner} takes: {', '.join(names)}.")
    matched: dict[str, InputSpec] = {}
    for name, spec in ((spec.name, spec) for spec in specs if spec.name is not None):
        if name not in names:
            raise KitError(f"{owner} has no input {name!r}. It takes: {', '.join(names)}.")
        if matched.setdefault(name, spec) is not spec:
            raise KitError(f"The input {name!r} was given twice.")
    free = (name for name in names if name not in matched)
    return matched | {next(free): spec for spec in specs if spec.name is None}
