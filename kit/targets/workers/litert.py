"""Converting with onnx2tf, and running in ai-edge-litert."""

import re
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnx2tf
from ai_edge_litert.interpreter import Interpreter

_IMAGE_RANK = 4


def build(source: str, result: str, ranges: dict) -> dict:
    graph = onnx.load(source, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in graph.input}
    # Left alone, onnx2tf would also move axis 1 of a sequence of tokens to the end.
    kept = [n for n, rank in ranks.items() if 2 < rank != _IMAGE_RANK and n not in weights]
    copy = shutil.copy(source, Path(source).with_name("copy.onnx"))  # it writes over its input
    onnx2tf.convert(
        input_onnx_file_path=str(copy),
        output_folder_path="onnx2tf",
        keep_shape_absolutely_input_names=kept or None,
        verbosity="warn",
    )
    Path("onnx2tf/copy_float32.tflite").replace(result)
    interpreter = Interpreter(result)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    return {
        "edition": f"onnx2tf {version('onnx2tf')}, ai-edge-litert {version('ai-edge-litert')}",
        "inputs": [_port(detail) for detail in inputs],
        "outputs": [_port(detail) for detail in outputs],
    }


def _port(detail: dict) -> tuple:
    sizes = [int(size) if size >= 0 else None for size in detail["shape_signature"]]
    return detail["name"], np.dtype(detail["dtype"]).name, sizes


def load(result: str) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    interpreter = Interpreter(result)
    interpreter.allocate_tensors()

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(detail["index"], array)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            raise RuntimeError(re.sub(r"See instructions: \S+", "", str(error))) from error
        return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]

    return run
