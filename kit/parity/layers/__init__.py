"""Comparing two sides layer by layer."""
