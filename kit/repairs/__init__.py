"""Changes to a whole graph: its batch, its input sizes and its opset. No torch."""
