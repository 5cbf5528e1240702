"""Notebook widgets. They collect settings and show results; the kit's verbs do the work."""
