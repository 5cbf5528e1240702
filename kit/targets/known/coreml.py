"""Core ML: coremltools for a PyTorch model, and onnx2coreml on top of it for an ONNX file."""

from kit.targets.target import Target, this_python_with

COREML = Target(
    name="coreml",
    title="Core ML",
    aliases=("mlpackage",),
    suffixes=(".mlpackage",),
    python=lambda: this_python_with("coremltools", "onnx2coreml"),
    install="python -m pip install coremltools onnx2coreml",
    fixed_shapes=True,
    lowest_opset=13,
    reads_pytorch=True,
)
