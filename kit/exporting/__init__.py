"""Turning a PyTorch model into an ONNX graph."""
