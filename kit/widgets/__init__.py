"""Notebook widgets. They collect settings and show results; the workflows do the work."""
