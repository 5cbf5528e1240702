"""ONNX files as graphs: opening, saving, shapes and provenance. No torch."""
