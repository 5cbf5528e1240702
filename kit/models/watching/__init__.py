"""A model as the judge's reference: its decisions, its rounding and its state."""
