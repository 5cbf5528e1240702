"""Converting to an ML Program in float32. Only macOS can run one."""

import json
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

_TYPES = {"DOUBLE": "float64"}


def build(source: str, result: str, ranges: dict) -> dict:
    convert = _from_onnx if source.endswith(".onnx") else _from_pytorch
    model, edition = convert(source)
    model.save(result)
    import coremltools as ct

    saved = ct.models.MLModel(result, skip_model_load=True).get_spec().description
    inputs, outputs = ([*map(_port, features)] for features in (saved.input, saved.output))
    return {"edition": edition, "inputs": inputs, "outputs": outputs}


def _from_onnx(source: str) -> tuple[Any, str]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or coremltools spends seconds on it
    import onnx2coreml

    edition = f"onnx2coreml {version('onnx2coreml')}, coremltools {version('coremltools')}"
    return onnx2coreml.convert(source, compute_precision="fp32"), edition


def _from_pytorch(source: str) -> tuple[Any, str]:
    import coremltools as ct
    import torch

    extra = {"names": ""}
    program = torch.export.load(source, extra_files=extra).run_decompositions({})
    model = ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS17,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
    )
    spec = model.get_spec()
    ports = spec.description.input, spec.description.output
    for features, names in zip(ports, json.loads(extra["names"]), strict=True):
        for feature, name in zip(features, names, strict=False):
            if name.isascii() and name.isidentifier():
                ct.utils.rename_feature(spec, feature.name, name)
    model = ct.models.MLModel(spec, weights_dir=model.weights_dir, skip_model_load=True)
    return model, f"coremltools {version('coremltools')}, from PyTorch"


def _port(feature: Any) -> tuple:
    array = feature.type.multiArrayType
    kind = array.ArrayDataType.Name(array.dataType)
    return feature.name, _TYPES.get(kind, kind.lower()), list(array.shape) or None


def load(result: str) -> Callable[[list[np.ndarray]], list[np.ndarray]] | str:
    if sys.platform != "darwin":
        return "Core ML runs only on macOS"
    import coremltools as ct

    model = ct.models.MLModel(result, compute_units=ct.ComputeUnit.CPU_ONLY)
    ports = model.get_spec().description

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(ports.input, arrays, strict=True)
        outputs = model.predict({port.name: np.atleast_1d(array) for port, array in pairs})
        return [np.asarray(outputs[port.name]) for port in ports.output]

    return run
