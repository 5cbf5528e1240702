"""Operators that the exporters lack or get wrong, written with operators that they have."""
