"""OpenVINO, which reads ONNX itself."""

from kit.targets.target import Target, this_python_with

OPENVINO = Target(
    name="openvino",
    title="OpenVINO",
    suffixes=(".xml",),
    companion=".bin",
    python=lambda: this_python_with("openvino"),
    install="python -m pip install openvino",
)
