"""Exporting a model that generates text, with its key-value cache."""
