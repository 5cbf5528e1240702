"""What other libraries' messages mean, where no exception type or fact about the graph tells.

Their wording may change with any release, so it is read nowhere else, and a test provokes each
message from the library itself.
"""

import re
from collections.abc import Callable
from functools import partial


def _says(pattern: str) -> Callable[[str], bool]:
    return lambda message: bool(re.search(pattern, message))


# Python and PyTorch
wants_dict = _says(r"attribute '(get|items|keys|values|pop)'|'str'|str\b.*ind|ind.*\bstr\b")
is_about_dtype = _says("type|Long|[Ff]loat|[Bb]ool|Double")
is_about_arguments = _says("TypeError: .*argument")
needs_values = _says("(?i)meta|data.dependent")  # on the meta device
without_numbers = partial(re.sub, r"\d+", "")

# The exporters
lacks_translation = _says("^No ONNX function")
is_unsupported = _says("not supported|[Uu]nsupported|NOT_IMPLEMENTED|implementation")
operators_in = re.compile(r"(?:::|\.)_?(\w+)").findall  # "median", of aten::median or aten.median

# onnx
is_type_fault = _says("TypeInferenceError|typestr|inconsistent type|unsupported type")
types_disagree = _says("inconsistent")

# ONNX Runtime
lacks_kernel = _says("NOT_IMPLEMENTED|Could not find an implementation|Failed to find kernel")
lacks_operator = _says("No Op registered|is deprecated|not a registered function")
is_out_of_memory = _says("bad.alloc|Failed to allocate|Unable to allocate|MemoryError")


def values_to_unpack(message: str) -> int | None:
    """How many values were expected where there was one."""
    found = re.search(r"not enough values to unpack \(expected (\d+), got 1", message)
    return int(found[1]) if found else None


def mentions(message: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", message))


def numbers_in(message: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![\d.])\d{1,12}(?![\d.]\d)", message)]


def shapes_in(message: str) -> list[tuple[int, ...]]:
    quoted = re.findall(r"[(\[]((?:\d+, )+\d+)[)\]]", message)
    return [tuple(map(int, text.split(", "))) for text in quoted]


def telling_line(lines: list[str]) -> str:
    """The first line of a message, but for TorchScript, which gives its cause last."""
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0]


def refused_type(message: str) -> str | None:
    found = re.search(r"unsupported type: tensor\((\w+)\)", message)
    return found[1] if found else None


def nodes_named(message: str) -> set[str]:
    found = re.findall(r"Name:'([^']+)'|[Nn]ode \(([^)]+)\)|with name '([^']+)'", message)
    return {name for match in found for name in match if name}


def where_named(message: str, name: str) -> int | None:
    """Where a message mentions a node or a value."""
    # A name such as "input" or "3" also occurs in ordinary sentences.
    if name.isalpha() or name.isdecimal():
        return _position(message, name, r"(?:['\"]|\): |[Nn]ode(?: -|:)? |e\.g\. )")
    return _position(message, name) if name in message else None


def where_operator(message: str, op: str) -> list[int | None]:
    return [_position(message, op, r"(?<![\w/])"), _position(message, f"ONNX_{op.upper()}")]


def _position(message: str, word: str, before: str = r"(?<![\w/.])") -> int | None:
    found = word and re.search(rf"{before}{re.escape(word)}(?![\w/]|\.\w)", message)
    return found.start() if found else None


def runtime_says(message: str, keep_node: bool = False) -> str:
    """ONNX Runtime's message without its codes, its places in C++, and the name of the node."""
    noise = (
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
        r"|\S+\.(?:h|cc):\d+ (?:.*?\)(?: const)?(?: \[with .*?\])? (?=\S))?"
        r"|Exception during initialization: |\[\w+Error\] |Non-zero status code returned "
        r"|Graph attribute inferencing failed: |This is an invalid model\. |false was false\. "
    )
    node = "" if keep_node else r"|while running .*? Status Message: |Node \(.*?\) Op \(\w+\) "
    return re.sub(noise + node, "", " ".join(message.split()))[: 400 if keep_node else 300]
