"""Converting and running with OpenVINO's own ONNX reader, on the CPU."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# `import openvino` would import its `ovc` tool, which reports usage as soon as it is imported.
sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]

import openvino as ov  # noqa: E402


def build(source: str, result: str, ranges: dict) -> dict:
    model = ov.Core().read_model(source)
    ov.save_model(model, result, compress_to_fp16=False)
    return {
        "edition": f"OpenVINO {ov.__version__.partition('-')[0]}",
        "inputs": [_port(port) for port in model.inputs],
        "outputs": [_port(port) for port in model.outputs],
    }


def _port(port: Any) -> tuple:
    shape, sizes = port.get_partial_shape(), None
    if shape.rank.is_static:
        sizes = [size.get_length() if size.is_static else None for size in shape]
    names = port.get_names()
    own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
    name = own if own in names else min(names, default=own)
    return name, port.get_element_type().to_dtype().name, sizes


def load(result: str) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    # Some processors would get 16-bit floats by default.
    compiled = ov.Core().compile_model(result, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        request = compiled.create_infer_request()
        request.infer(arrays)
        return [tensor.data.copy() for tensor in request.output_tensors]

    return run
