"""Netron and a weightless graph, packed as text that can travel in a widget's state."""

import base64
import gzip
import json
import math
import re
from functools import cache
from importlib.resources import files

from onnx import ModelProto, TensorProto
from onnx.external_data_helper import uses_external_data

from kit.graph.walk import all_nodes, all_tensors
from kit.widgets.common.parts import static

SHOWN_NUMBERS = 16  # enough for a shape, pads or scales
_MODULES = ("view", "browser", "base", "grapher", "dagre", "zip", "tar", "json", "text")
_FORMAT_MODULES = ("protobuf", "flatbuffers", "onnx", "onnx-proto")
_REWORDING = {
    "Tensor data is empty.": "Weights stay in the file, and are not sent to this page.",
    # Netron's angle brackets are missing from a machine that has no CJK font.
    r"\u3008": r"\u27E8",
    r"\u3009": r"\u27E9",
}
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; worker-src blob:; "
    "style-src 'unsafe-inline'; img-src data:"
)


def _netron(name: str) -> str:
    return files("netron").joinpath(name).read_text("utf-8")


_operator_docs = cache(lambda: json.loads(_netron("onnx-metadata.json")))


def _packed(data: bytes) -> str:
    # Base64, because Colab drops binary buffers.
    return base64.b64encode(gzip.compress(data, compresslevel=5, mtime=0)).decode()


@cache
def packed_netron() -> str:
    """Netron's page, cut off from the network, and the modules that draw an ONNX file."""
    unwanted = r"(?s)<script\b.*?</script>|<link\b[^>]*>|<meta http-equiv[^>]*>"
    page = re.sub(unwanted, "", _netron("index.html"))
    head = (
        f'<head><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="type" content="Notebook"><style id="grapher">{_netron("grapher.css")}</style>'
    )
    tail = (
        f"<style>{static('frame.css')}</style>"
        f'<script type="module">{static("frame.js")}</script></head>'
    )
    modules = {name: _netron(f"{name}.js") for name in (*_MODULES, *_FORMAT_MODULES)}
    for old, new in _REWORDING.items():
        modules["view"] = modules["view"].replace(old, new)
    page = page.replace("<head>", head, 1).replace("</head>", tail, 1)
    return _packed(json.dumps({"page": page, "modules": modules}).encode())


def packed_operators(model: ModelProto) -> str:
    """Netron's documentation of the operators that `model` uses."""
    used = {node.op_type for node in all_nodes(model)}
    docs = [doc for doc in _operator_docs() if doc["name"] in used]
    return _packed(json.dumps(docs).encode())


def packed_graph(light: ModelProto) -> str:
    """Turns each weight of `light` into a reference to no file. Shapes and types stay."""
    light.ClearField("training_info")
    for field in ("producer_name", "producer_version"):  # Netron draws nothing unless it is ASCII
        setattr(light, field, re.sub(r"[^ -~]", "?", str(getattr(light, field))))
    for tensor in all_tensors(light):
        if uses_external_data(tensor) or math.prod(tensor.dims) > SHOWN_NUMBERS:
            hollow = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            hollow.data_location = TensorProto.EXTERNAL
            hollow.external_data.add(key="location", value="not sent")
            tensor.CopyFrom(hollow)
    return _packed(light.SerializeToString())
