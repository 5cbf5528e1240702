"""Models and weights from the files that people have."""
