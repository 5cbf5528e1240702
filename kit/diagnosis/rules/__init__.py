"""The rules that find faults, one subject to a file."""
