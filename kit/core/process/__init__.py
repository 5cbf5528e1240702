"""Sharing a process with the caller: its memory, output, interrupts and garbage collector."""
