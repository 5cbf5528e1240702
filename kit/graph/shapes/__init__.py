"""Shapes and types, worked out node by node without running the model."""
