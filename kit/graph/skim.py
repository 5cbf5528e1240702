"""Reading an ONNX file's structure while its weights stay on disk.

Protobuf parses a whole message or nothing. So this walks the file's fields, and swaps each large
block of tensor data for an external-data reference to that block's place in the file itself.
"""

from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

LARGE_BYTES = 4096
# Packed floats and doubles have the same bytes as raw data.
_TENSOR_DATA = {"raw_data", "float_data", "double_data"}
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_MAX_DEPTH = 100  # protobuf's own limit


def skim(path: Path) -> ModelProto:
    with path.open("rb") as file:
        light = _skim(file, path.stat().st_size, ModelProto.DESCRIPTOR, path.name, 0)
    return ModelProto.FromString(light)


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _skim(file: BinaryIO, end: int, message: Any, location: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("nested too deeply")
    parts, reference = [], TensorProto()
    while (start := file.tell()) < end:
        tag = _read_varint(file)
        size = _payload_size(file, tag & 7)
        payload = file.tell()
        if payload + size > end:
            raise EOFError
        field = message.fields_by_number.get(tag >> 3) if size >= LARGE_BYTES else None
        if field and message is TensorProto.DESCRIPTOR and field.name in _TENSOR_DATA:
            point_to(reference, location, payload, size)
            file.seek(payload + size)
        elif field and field.message_type:
            inner = _skim(file, payload + size, field.message_type, location, depth + 1)
            parts += [_varint(tag), _varint(len(inner)), inner]
        else:
            file.seek(start)
            parts.append(file.read(payload + size - start))
    # The reference goes last, to override a data_location that the tensor spells out.
    return b"".join(parts) + reference.SerializeToString()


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
