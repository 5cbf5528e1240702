"""Errors, input specs, files and progress. Imports neither torch nor onnx."""
