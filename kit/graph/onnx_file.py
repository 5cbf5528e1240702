"""An ONNX file whose structure is in memory and whose weights are on disk."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from kit.core.errors import KitError
from kit.core.files import existing_file, lookalike
from kit.core.specs import shape_text
from kit.graph.skim import LARGE_BYTES, point_to, skim
from kit.graph.walk import Dims, all_tensors, dims_of, dtype_name, fed_inputs

SINGLE_FILE_LIMIT = 2**31 - 1  # protobuf's


@dataclass(frozen=True)
class Port:
    """An input or output, as the file declares it."""

    name: str
    dtype: str
    shape: Dims | None

    @classmethod
    def of(cls, value: ValueInfoProto) -> "Port":
        kind = value.type.WhichOneof("value") or "tensor_type"
        if kind != "tensor_type":
            return cls(value.name, kind.removesuffix("_type"), None)
        return cls(value.name, dtype_name(value.type.tensor_type.elem_type), dims_of(value))

    def __str__(self) -> str:
        return f"{self.name}: {shape_text(self.shape)}, {self.dtype}"


@dataclass
class OnnxFile:
    path: Path
    model: ModelProto  # large tensors are references into `path`, or into files beside it

    @classmethod
    def open(cls, source: Any) -> "OnnxFile":
        """Open a path, or the file of a result."""
        if hasattr(source, "status") and hasattr(source, "path"):
            if source.path is None:
                raise KitError("This result has no file, since the work failed.")
            source = source.path
        path = existing_file(source)
        try:
            model = skim(path)
        except OSError as error:
            raise KitError(f"Can't read {path}: {error.strerror}.") from error
        except (DecodeError, EOFError) as error:
            raise _not_onnx(path, cut_short=isinstance(error, EOFError)) from error
        if not model.HasField("graph"):
            raise _not_onnx(path, cut_short=False)
        return cls(path, model)

    def copy(self) -> "OnnxFile":
        return OnnxFile(self.path, copy.deepcopy(self.model))

    @property
    def in_code(self) -> str:
        """The path for a suggested line of Python: as typed, but without one machine's folders."""
        return repr(self.path.name if self.path.is_absolute() else self.path.as_posix())

    @property
    def inputs(self) -> list[Port]:
        return [Port.of(value) for value in fed_inputs(self.model.graph)]

    @property
    def outputs(self) -> list[Port]:
        return [Port.of(value) for value in self.model.graph.output]

    def locate(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """The file, offset and length of an external tensor's data."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        parts = PureWindowsPath(location)
        if location != self.path.name and (parts.anchor or ".." in parts.parts):
            raise KitError(f"The weights of {self.path.name} point outside its folder: {location}")
        file = self.path.parent / location
        if not os.path.isfile(file):  # noqa: PTH113 (never raises)
            raise KitError(
                f"{self.path.name} keeps its weights in {location}, which is missing. "
                "Copy that file into the same folder."
            )
        size = file.stat().st_size
        numbers = [entries.get("offset") or "0", entries.get("length") or "0"]
        if not all(number.isdecimal() for number in numbers):
            raise KitError(f"The place of {tensor.name!r} in {location} is not a number.")
        offset = int(numbers[0])
        length = int(numbers[1]) or max(size - offset, expected_bytes(tensor))
        if offset + length > size:
            raise KitError(
                f"{location} is cut short: it has {size:,} bytes, and {tensor.name!r} ends at "
                f"{offset + length:,}. Copy or download it again."
            )
        return file, offset, length

    def data_of(self, tensor: TensorProto) -> bytes:
        file, offset, length = self.locate(tensor)
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)

    def array(self, tensor: TensorProto) -> np.ndarray:
        if uses_external_data(tensor):
            data = self.data_of(tensor)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)

    @property
    def size(self) -> int:
        """Bytes, with the weights."""
        external = filter(uses_external_data, all_tensors(self.model))
        return self.model.ByteSize() + sum(self.locate(tensor)[2] for tensor in external)

    def with_weights(self) -> ModelProto:
        model = copy.deepcopy(self.model)
        for tensor in filter(uses_external_data, all_tensors(model)):
            _embed(tensor, self.data_of(tensor))
        return model

    def save(self, path: Path) -> None:
        """Write one file if it can hold everything, else the weights to `<path>.data`."""
        if self.size < SINGLE_FILE_LIMIT:
            path.write_bytes(self.with_weights().SerializeToString())
            return
        model, beside = copy.deepcopy(self.model), path.with_name(f"{path.name}.data")
        with beside.open("wb") as weights:
            for tensor in filter(uses_external_data, all_tensors(model)):
                data = self.data_of(tensor)
                if len(data) < LARGE_BYTES:
                    _embed(tensor, data)
                    continue
                weights.write(bytes(-weights.tell() % LARGE_BYTES))  # aligned, so it can be mapped
                point_to(tensor, beside.name, weights.tell(), len(data))
                weights.write(data)
        path.write_bytes(model.SerializeToString())


def _embed(tensor: TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def expected_bytes(tensor: TensorProto) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = dtype.name[-1] in "24" and dtype.itemsize == 1
    return 0 if packed else int(np.prod(tensor.dims)) * dtype.itemsize


def _not_onnx(path: Path, cut_short: bool) -> KitError:
    if what := lookalike(path):
        return KitError(f"{path} is no ONNX model: it is {what}.")
    with path.open("rb") as file:
        if cut_short and file.read(1) == b"\x08":
            return KitError(f"{path} starts like an ONNX model and is cut short. Copy it again.")
    return KitError(f"{path} is no ONNX model.")
