"""Small ONNX files for judges to hand to an answer. Writing them as text needs no exporter."""

from pathlib import Path

import numpy as np
import onnx


def graph_from_text(text: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name, array in weights.items():
        typed = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
    return model


def saved(model: onnx.ModelProto, path: Path) -> Path:
    onnx.save(model, path)
    return path
