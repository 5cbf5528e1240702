"""Reading an ONNX file's structure within limits, while its weights stay on disk.

Protobuf parses a whole message or nothing. So this walks the file's fields, and swaps each large
block of tensor data for an external-data reference to that block's place in the file itself.
"""

from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import UInt64Value
from onnx import ModelProto, NodeProto, TensorProto

from kit.core.errors import KitError
from kit.core.files import in_utf8
from kit.core.limits import MAX_NESTING, MAX_NODES
from kit.graph.walk import subgraphs

LARGE_BYTES = 4096
# Packed floats and doubles have the same bytes as raw data.
_TENSOR_DATA = {"raw_data", "float_data", "double_data"}
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_MAX_DEPTH = 100  # protobuf's own limit
_Key = tuple[str, str, str]


def skim(path: Path) -> ModelProto:
    """Raises EOFError if the file is cut short, and DecodeError if it is no protobuf."""
    with path.open("rb") as file:
        size = path.stat().st_size
        light = _Skimmer(file, path.name, LARGE_BYTES).skim(size, ModelProto.DESCRIPTOR, 0)
        try:
            return ModelProto.FromString(light)
        except DecodeError:  # which doesn't say whether depth is the cause, so go down every branch
            file.seek(0)
            _Skimmer(file, path.name, 1).skim(size, ModelProto.DESCRIPTOR, 0)
            raise


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


class _Skimmer:
    """Fields under `smallest` bytes are copied without a look inside."""

    def __init__(self, file: BinaryIO, name: str, smallest: int) -> None:
        self.file, self.name, self.smallest, self.nodes = file, name, smallest, 0

    def skim(self, end: int, message: Any, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise KitError(
                f"{self.name} nests subgraphs or types too deeply to be read. "
                f"The limit is {MAX_NESTING} subgraphs, one inside the other."
            )
        file, light, reference = self.file, bytearray(), TensorProto()
        node_field = message.fields_by_name.get("node")
        holds_nodes = node_field and node_field.message_type is NodeProto.DESCRIPTOR
        node_tag = node_field.number << 3 | _SIZED if holds_nodes else None
        while (start := file.tell()) < end:
            tag = _read_varint(file)
            if tag < 8:  # as in the zeros that an unfinished download ends with
                raise DecodeError("no field has the number 0")
            size = _payload_size(file, tag & 7)
            payload = file.tell()
            if payload + size > end:
                raise DecodeError("a field overruns its message") if depth else EOFError
            self.nodes += tag == node_tag
            if self.nodes > MAX_NODES:
                raise _too_many(self.name, f"over {MAX_NODES:,} nodes, which is the limit")
            field = message.fields_by_number.get(tag >> 3) if size >= self.smallest else None
            if field and message is TensorProto.DESCRIPTOR and field.name in _TENSOR_DATA:
                point_to(reference, in_utf8(self.name), payload, size)
                file.seek(payload + size)
            elif field and field.message_type:
                inner = self.skim(payload + size, field.message_type, depth + 1)
                light += varint(tag) + varint(len(inner)) + inner
            else:
                file.seek(start)
                light += file.read(payload + size - start)
        # The reference goes last, to override a data_location that the tensor spells out.
        return bytes(light + reference.SerializeToString())


def _payload_size(file: BinaryIO, wire_type: int) -> int:
    if wire_type in (_VARINT, _SIZED):
        return _read_varint(file) * (wire_type == _SIZED)  # any other number is the value itself
    if wire_type in (_FIXED_64, _FIXED_32):
        return 8 if wire_type == _FIXED_64 else 4
    raise DecodeError("not protobuf")


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise EOFError
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("not protobuf")


def varint(number: int) -> bytes:
    return UInt64Value(value=number).SerializeToString()[1:] or b"\0"  # without the wrapper's tag


def check_extent(model: ModelProto, name: str) -> None:
    """Raises KitError past the limits. It takes time for the nodes as stored, not as expanded."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[_Key, tuple[int, int] | None] = {}  # None while it is being measured

    def check_depth(depth: int) -> None:
        if depth > MAX_NESTING:
            raise KitError(
                f"{name} nests subgraphs and functions more than {MAX_NESTING} deep, which is the "
                "limit. Inline its functions, or write the repetition as a Loop."
            )

    def of_function(key: _Key, depth: int) -> tuple[int, int]:
        if key not in measured:
            measured[key] = None
            measured[key] = of_graph(functions[key], depth)
        if (extent := measured[key]) is None:
            raise KitError(
                f"The function {key[1]!r} in {name} calls itself, which ONNX doesn't allow. "
                "Write the repetition as a Loop."
            )
        return extent

    def of_graph(graph: Any, depth: int) -> tuple[int, int]:
        """Its nodes, and how many levels lie below it."""
        check_depth(depth)
        nodes, levels = len(graph.node), 0
        for node in graph.node:
            inner = [of_graph(body, depth + 1) for body in subgraphs(node)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(of_function(key, depth + 1))
            for more, below in inner:
                nodes, levels = nodes + more, max(levels, below + 1)
        check_depth(depth + levels)
        return nodes, levels

    nodes = len(model.graph.node)
    if nodes <= MAX_NODES:
        nodes = of_graph(model.graph, 0)[0]
        nodes += sum(of_function(key, 0)[0] for key in functions if key not in measured)
    if nodes > MAX_NODES:
        calls = ", counting a function's at every call" if functions else ""
        raise _too_many(name, f"{nodes:,} nodes{calls}, and the limit is {MAX_NODES:,}")


def _too_many(name: str, nodes: str) -> KitError:
    advice = "If a Python loop was unrolled into it, export one step of the loop."
    return KitError(f"{name} has {nodes}. {advice}")
