"""Exporting code that the exporters refuse or get wrong, with no change to that code."""
