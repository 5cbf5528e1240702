"""An ONNX file whose structure is in memory and whose weights are on disk."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from kit.core.errors import KitError
from kit.core.files import FAILED_DOWNLOADS, Format, existing_file, format_of, in_utf8
from kit.core.specs import shape_text
from kit.graph.skim import LARGE_BYTES, check_extent, point_to, skim, varint
from kit.graph.walk import Dims, all_graphs, all_tensors, dims_of, dtype_name, fed_inputs

SINGLE_FILE_LIMIT = 2**31 - 1  # protobuf's
_GRAPH_TAG = varint(ModelProto.GRAPH_FIELD_NUMBER << 3 | 2)  # 2: its length follows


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
            if (kind := format_of(path)) not in (None, Format.ONNX):
                raise KitError(f"{path} is no ONNX model: it is {kind.value}.")
            model = skim(path)
        except OSError as error:
            raise KitError(f"Can't read {path}: {error.strerror}.") from error
        except (DecodeError, EOFError) as error:
            raise _not_onnx(path, kind, cut_short=isinstance(error, EOFError)) from error
        if not model.HasField("graph"):
            raise _not_onnx(path, kind, cut_short=True)
        check_extent(model, path.name)
        if bytes in map(type, _names_in(model)):  # as protobuf gives text that is no UTF-8
            raise KitError(f"{path} is damaged: a name in it is no UTF-8 text. Copy it again.")
        return cls(path, model)

    def copy(self) -> "OnnxFile":
        return OnnxFile(self.path, copy.deepcopy(self.model))

    @property
    def name(self) -> str:
        """The file's name as text that a plot or a graph can hold, whatever the locale."""
        return in_utf8(self.path.name)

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
        file = self._file_named(location := location_of(tensor))
        size = file.stat().st_size
        numbers = [entries.get("offset") or "0", entries.get("length") or "0"]
        if not all(number.isdecimal() for number in numbers):
            raise KitError(f"The place of {tensor.name!r} in {location} is not a number.")
        offset = int(numbers[0])
        length = int(numbers[1]) or max(size - offset, expected_bytes(tensor))
        suspect = file != self.path and (offset == 0 or offset + length > size)
        if suspect and (kind := format_of(file)) in FAILED_DOWNLOADS:
            raise KitError(f"{location} holds no weights: it is {kind.value}.")
        if offset + length > size:
            raise KitError(
                f"{location} is cut short: it has {size:,} bytes, and {tensor.name!r} ends at "
                f"{offset + length:,}. Copy or download it again."
            )
        return file, offset, length

    def _file_named(self, location: str) -> Path:
        name, parts = self.name, PureWindowsPath(location)  # splits at either kind of slash
        if location == name:
            return self.path
        if parts.anchor or ".." in parts.parts:
            raise KitError(f"The weights of {name} point outside its folder: {location}")
        file = beside(self.path, location)
        if not os.path.isfile(file):  # noqa: PTH113 (never raises)
            raise KitError(
                f"{name} keeps its weights in {location}, which is missing. "
                "Copy that file into the same folder."
            )
        # In a Hugging Face cache, the graph and its weights are both links into one other folder.
        real, homes = file.resolve(), (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(map(real.is_relative_to, homes)):
            raise KitError(
                f"The weights of {name} point outside its folder: {location} is a link to {real}. "
                "Put the file itself in the link's place."
            )
        if not os.access(file, os.R_OK):
            raise KitError(f"Can't read {file}: Permission denied.")
        return file

    def files(self) -> set[Path]:
        """The graph's file and those of its weights. Raises KitError if any can't be read."""
        external = filter(uses_external_data, all_tensors(self.model))
        return {self.path, *(self.locate(tensor)[0] for tensor in external)}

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
            pieces = self._pieces()  # first, since the weights may come from `path`
            with path.open("wb") as stream:
                stream.writelines(pieces)
            return
        model, location = copy.deepcopy(self.model), f"{in_utf8(path.name)}.data"
        with beside(path, location).open("wb") as weights:
            for tensor in filter(uses_external_data, all_tensors(model)):
                data = self.data_of(tensor)
                if len(data) < LARGE_BYTES:
                    _embed(tensor, data)
                    continue
                weights.write(bytes(-weights.tell() % LARGE_BYTES))  # aligned, so it can be mapped
                point_to(tensor, location, weights.tell(), len(data))
                weights.write(data)
        path.write_bytes(model.SerializeToString())

    def _pieces(self) -> list[bytes]:
        """The bytes that protobuf would write, without holding all the weights three times."""
        gap = onnx.GraphProto(initializer=[{"name": os.urandom(16).hex()}])
        (rest := self.copy()).model.graph.ClearField("initializer")
        (model := rest.with_weights()).graph.MergeFrom(gap)
        graph = model.graph.SerializeToString().split(gap.SerializeToString())
        for weight in self.model.graph.initializer:
            alone = OnnxFile(self.path, ModelProto(graph={"initializer": [weight]}))
            graph.insert(-1, alone.with_weights().graph.SerializeToString())
        model.graph.CopyFrom(gap)  # the fields keep their order, by which OpenVINO knows a file
        head, tail = model.SerializeToString().split(ModelProto(graph=gap).SerializeToString())
        return [head, _GRAPH_TAG, varint(sum(map(len, graph))), *graph, tail]


def location_of(tensor: TensorProto) -> str:
    return str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def beside(graph: Path, location: str) -> Path:
    """The file that a graph means. It spells the name in UTF-8, whatever the locale."""
    return graph.parent / os.fsdecode(location.encode())


def _embed(tensor: TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def expected_bytes(tensor: TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise KitError(f"The weight {tensor.name!r} has the unknown type {tensor.data_type}.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = dtype.name[-1] in "24" and dtype.itemsize == 1
    return 0 if packed else math.prod(tensor.dims) * dtype.itemsize


def _names_in(model: ModelProto) -> Iterator[str]:
    yield from (opset.domain for opset in model.opset_import)
    yield from (tensor.name for tensor in all_tensors(model))
    for graph in all_graphs(model):
        for node in graph.node:
            yield from (node.name, node.op_type, node.domain, *node.input[:], *node.output[:])
            yield from (attribute.name for attribute in node.attribute[:])
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        yield value.name
        yield from (dim.dim_param for dim in value.type.tensor_type.shape.dim)


def _not_onnx(path: Path, kind: Format | None, cut_short: bool) -> KitError:
    if kind is not Format.ONNX:
        return KitError(f"{path} is no ONNX model.")
    fault = "cut short" if cut_short else "damaged"
    return KitError(f"{path} starts like an ONNX model and is {fault}. Copy it again.")
