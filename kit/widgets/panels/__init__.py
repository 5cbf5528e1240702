"""The parts of the Workbench."""
