"""Asking ONNX Runtime about a graph or a node, in a process that may crash without harm."""
