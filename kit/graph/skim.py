"""Reading an ONNX file's structure while its weights stay on disk.

Protobuf parses a whole message or nothing. So this walks the file's fields, and swaps each large
block of tensor data for an external-data reference to that block's place in the file itself.
"""

from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto

from kit.core.errors import KitError
from kit.core.files import in_utf8
from kit.core.limits import MAX_NESTING, MAX_NODES

LARGE_BYTES = 4096
# Packed floats and doubles have the same bytes as raw data.
_TENSOR_DATA = {"raw_data", "float_data", "double_data"}
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_MAX_DEPTH = 100  # protobuf's own limit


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
            if tag == node_tag:
                self._count_node()
            field = message.fields_by_number.get(tag >> 3) if size >= self.smallest else None
            if field and message is TensorProto.DESCRIPTOR and field.name in _TENSOR_DATA:
                point_to(reference, in_utf8(self.name), payload, size)
                file.seek(payload + size)
            elif field and field.message_type:
                inner = self.skim(payload + size, field.message_type, depth + 1)
                light += _varint(tag) + _varint(len(inner)) + inner
            else:
                file.seek(start)
                light += file.read(payload + size - start)
        # The reference goes last, to override a data_location that the tensor spells out.
        return bytes(light + reference.SerializeToString())

    def _count_node(self) -> None:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise KitError(
                f"{self.name} has over {MAX_NODES:,} nodes, which is the limit. If a Python loop "
                "was unrolled into it, export one step of the loop."
            )


def _payload_size(file: BinaryIO, wire_type: int) -> int:
    if wire_type not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
        raise DecodeError("not protobuf")
    if wire_type in (_FIXED_64, _FIXED_32):
        return 8 if wire_type == _FIXED_64 else 4
    number = _read_varint(file)
    return number if wire_type == _SIZED else 0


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


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
