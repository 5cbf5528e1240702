"""What other libraries' messages mean, where no exception type or fact about the graph tells.

Their wording may change with any release, so it is read nowhere else, and a test provokes each
message from the library itself.
"""

import re

# Python


def is_about_arguments(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "argument" in str(error)


def wants_dict(message: str) -> bool:
    """A tensor was used as a dict."""
    return bool(
        re.search(r"attribute '(get|items|keys|values|pop)'|'str'|str\b.*ind|ind.*\bstr\b", message)
    )


def values_to_unpack(message: str) -> int | None:
    """How many values were expected where there was one."""
    found = re.search(r"not enough values to unpack \(expected (\d+), got 1", message)
    return int(found[1]) if found else None


def mentions(message: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", message))


# PyTorch


def needs_values(message: str) -> bool:
    """A call on the meta device failed for want of real numbers, and not for its shapes."""
    return bool(re.search(r"meta|data.dependent", message, re.IGNORECASE))


def is_about_dtype(message: str) -> bool:
    return bool(re.search(r"type|Long|[Ff]loat|[Bb]ool|Double", message))


def numbers_in(message: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![\d.])\d{1,12}(?![\d.]\d)", message)]


def without_numbers(message: str) -> str:
    return re.sub(r"\d+", "", message)


def shapes_in(message: str) -> list[tuple[int, ...]]:
    quoted = re.findall(r"[(\[]((?:\d+, )+\d+)[)\]]", message)
    return [tuple(map(int, text.split(", "))) for text in quoted]


def telling_line(lines: list[str]) -> str:
    """The first line of a message, but for TorchScript, which gives its cause last."""
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0]


def tracer_froze_a_value(log: str) -> bool:
    """All of the tracer's warnings are of one class, and most are harmless."""
    return "Converting a tensor" in log


def lacks_translation(message: str) -> bool:
    """The default exporter has no ONNX for an operator."""
    return message.startswith("No ONNX function")


def is_unsupported(message: str) -> bool:
    """An exporter, or the runtime after it, lacks an operator."""
    return bool(re.search(r"not supported|[Uu]nsupported|NOT_IMPLEMENTED|implementation", message))


def operators_in(message: str) -> list[str]:
    """Such as "median", from aten::median or aten.median.default."""
    return re.findall(r"(?:::|\.)_?(\w+)", message)


# onnx


def is_type_fault(message: str) -> bool:
    return bool(re.search("TypeInferenceError|typestr|inconsistent type|unsupported type", message))


def refused_type(message: str) -> str | None:
    found = re.search(r"unsupported type: tensor\((\w+)\)", message)
    return found[1] if found else None


def types_disagree(message: str) -> bool:
    return "inconsistent" in message


# ONNX Runtime


def lacks_kernel(message: str) -> bool:
    """It knows the operator, and can't run it on these types."""
    return bool(re.search("NOT_IMPLEMENTED|Could not find an impl|Failed to find kernel", message))


def lacks_operator(message: str) -> bool:
    return bool(re.search("No Op registered|is deprecated|not a registered function", message))


def nodes_named(message: str) -> set[str]:
    found = re.findall(r"Name:'([^']+)'|[Nn]ode \(([^)]+)\)|with name '([^']+)'", message)
    return {name for match in found for name in match if name}


# Any converter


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
