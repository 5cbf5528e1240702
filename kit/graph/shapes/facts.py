"""What is known about a value without running the model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, helper

from kit.core.specs import shape_text
from kit.graph.walk import dtype_name

Shape = tuple[int | None, ...]
MAX_INTEGERS = 256
MAX_FLOATS = 16  # enough for scales and sizes, and too few for most weights


class Fact(NamedTuple):
    """None stands for the unknown: a rank, one size, all the numbers, or one of them."""

    dtype: int = 0
    shape: Shape | None = None
    value: tuple[Any, ...] | None = None  # flattened
    container: bytes = b""  # the serialised type of a sequence, optional or map

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Fact":
        fact = cls(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        return fact._replace(value=tuple(array.ravel().tolist())) if fact.is_small else fact

    @classmethod
    def of_type(cls, proto: TypeProto) -> "Fact":
        if proto.WhichOneof("value") not in ("tensor_type", None):
            return cls(container=proto.SerializeToString())
        tensor = proto.tensor_type
        if not tensor.HasField("shape"):
            return cls(tensor.elem_type)
        sizes = (dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
        return cls(tensor.elem_type, tuple(sizes))

    @property
    def has_type(self) -> bool:
        return bool(self.dtype or self.container)

    @property
    def elements(self) -> int | None:
        return product(self.shape)

    @property
    def is_small(self) -> bool:
        """Whether its numbers are worth following, since a shape may be made from them."""
        count = self.elements
        if count is None or count > MAX_INTEGERS:
            return False
        name = dtype_name(self.dtype)
        if name in ("float16", "float32", "float64"):
            return count <= MAX_FLOATS
        return name in ("bool", "uint8", "int8", "int16", "int32", "int64")

    @property
    def numbers(self) -> tuple[Any, ...] | None:
        """The value, if all of it is known."""
        return None if self.value is None or None in self.value else self.value

    def array(self, unknown: int = 0) -> np.ndarray:
        """Its numbers, with `unknown` for each one that isn't known."""
        known = (None,) * (self.elements or 0) if self.value is None else self.value
        numbers = [unknown if number is None else number for number in known]
        with np.errstate(all="ignore"):
            array = np.array(numbers).astype(helper.tensor_dtype_to_np_dtype(self.dtype))
        return array.reshape([size or 0 for size in self.shape or ()])

    def to_type(self) -> TypeProto:
        if self.container:
            return TypeProto.FromString(self.container)
        return helper.make_tensor_type_proto(self.dtype, self.shape)

    def union(self, other: "Fact") -> "Fact":
        """What is true of a value that may be either."""
        if self == other:
            return self
        if self.container and other.container:
            proto = inner = self.to_type()
            while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
                inner = getattr(inner, kind).elem_type
            if kind == "tensor_type":
                inner.tensor_type.ClearField("shape")
            return Fact.of_type(proto)
        if self.dtype != other.dtype:
            return UNKNOWN
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Fact(self.dtype)
        pairs = zip(self.shape, other.shape, strict=True)
        return Fact(self.dtype, tuple(a if a == b else None for a, b in pairs))

    def __str__(self) -> str:
        if self.container:
            return str(self.to_type().WhichOneof("value")).removesuffix("_type")
        return f"{shape_text(self.shape)} {dtype_name(self.dtype)}"


UNKNOWN = Fact()


class Misfit(Exception):
    """A node can't take its inputs. `kind` is shape, type, or definition for a malformed node."""

    def __init__(self, message: str, kind: str = "shape") -> None:
        super().__init__(message)
        self.kind = kind


class Inferred(NamedTuple):
    """What one node makes of its inputs."""

    outputs: tuple[Fact, ...] = ()  # those left off are unknown
    fault: tuple[str, str] | None = None  # kind and message
    not_checked: str = ""


def product(sizes: Sequence[int | None] | None) -> int | None:
    if sizes is None or None in sizes:
        return None
    return math.prod(size or 0 for size in sizes)


def shapes_differ(stated: Sequence[Any] | None, found: Sequence[Any] | None) -> bool:
    """In rank, or in a size that both give as a number."""
    if stated is None or found is None or stated == found:
        return False
    numbers = [(a, b) for a, b in zip(stated, found, strict=False) if type(a) is type(b) is int]
    return len(stated) != len(found) or any(0 <= a != b for a, b in numbers)


def are_sized(facts: Sequence[Fact]) -> bool:
    """Values with no type are left out, such as the optional ones that a node doesn't have."""
    return all(fact.elements is not None or fact.container for fact in facts if fact.has_type)
