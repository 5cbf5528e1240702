"""Rules that find what is wrong with an ONNX file, and name the cause."""
