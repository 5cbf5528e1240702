"""Running a file in ONNX Runtime, on the CPU."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, ValueInfoProto
from onnx.external_data_helper import uses_external_data

from kit.core import foreign_text
from kit.core.files import in_utf8
from kit.graph.onnx_file import SINGLE_FILE_LIMIT, OnnxFile
from kit.graph.provenance import source_of
from kit.graph.skim import point_to
from kit.graph.walk import all_nodes, all_tensors, depending_on_data, dtype_name
from kit.runtimes.runner import RunError

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:h|cc):\d+ (?:.*?\)(?: const)? (?=\S))?|Non-zero status code returned "
)


@dataclass
class _NativePath:
    """ONNX Runtime takes text only if it is valid UTF-8, and takes plain bytes for a model."""

    path: Path

    def __fspath__(self) -> bytes:
        return os.fsencode(self.path)


class OrtRunner:
    """Runs the file as it is on disk or, with `taps`, `file.model` with those as extra outputs."""

    def __init__(
        self, file: OnnxFile, *, optimise: bool = True, label: str = "", taps: Sequence[str] = ()
    ) -> None:
        self.file, self.label = file, label or "ONNX Runtime"
        self.input_names = [port.name for port in file.inputs]
        self.output_names = [port.name for port in file.outputs]
        self.constant_outputs = set(self.output_names) - depending_on_data(file.model.graph)
        self.unordered_outputs = _detections(file)
        types = {dtype_name(tensor.data_type) for tensor in all_tensors(file.model)}
        self.float_types = {name for name in types if "float" in name}
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # an arena keeps the largest batch's memory
        # Spinning threads would take the cores from PyTorch, which runs in turn with this.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        source: _NativePath | bytes = _NativePath(file.path)
        if taps:
            model = file.with_weights() if file.size < SINGLE_FILE_LIMIT else _mapped(file, options)
            extra = [name for name in taps if name not in self.output_names]
            model.graph.output.extend(ValueInfoProto(name=name) for name in extra)
            source = model.SerializeToString()
            del model
        try:
            self.session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no narrower base
            raise self._explain(error) from error

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return _tensors(self._run(arrays))

    def run_by_name(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self._run(arrays), strict=True))

    def _run(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        if len(arrays) != len(self.input_names):
            names = ", ".join(self.input_names)
            raise RunError(f"it takes {len(self.input_names)} inputs ({names}), not {len(arrays)}")
        try:
            return self.session.run(None, dict(zip(self.input_names, arrays, strict=True)))
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> RunError:
        message = " ".join(str(error).split())
        named = foreign_text.nodes_named(message)
        sources = (source_of(node) for node in all_nodes(self.file.model) if node.name in named)
        return RunError(_NOISE.sub("", message)[:400], next(filter(None, sources), None))


def _mapped(file: OnnxFile, options: ort.SessionOptions) -> ModelProto:
    """A graph to load from memory. ONNX Runtime then follows no link out of the weights' folder."""
    real = {path: path.resolve() for path in file.files()}
    folder = Path(os.path.commonpath([path.parent for path in real.values()]))
    options.add_session_config_entry(_WEIGHTS_FOLDER, os.fsencode(folder))
    model = file.copy().model
    for tensor in filter(uses_external_data, all_tensors(model)):
        path, offset, length = file.locate(tensor)
        point_to(tensor, in_utf8(real[path].relative_to(folder)), offset, length)
    return model


def _detections(file: OnnxFile) -> set[str]:
    """In a graph that suppresses boxes, the outputs whose length the data decides."""
    if not any(node.op_type == "NonMaxSuppression" for node in all_nodes(file.model)):
        return set()
    given = {dim for port in file.inputs for dim in port.shape or () if dim}
    lengths = {port.name: (port.shape or [None])[0] for port in file.outputs}
    return {name for name, n in lengths.items() if not isinstance(n, int) and n not in given}


def _tensors(value: Any) -> list[np.ndarray]:
    """Sequence and map outputs count as the tensors in them."""
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    if value is None:
        return []
    return [np.asarray(list(value.values()) if isinstance(value, dict) else value)]
