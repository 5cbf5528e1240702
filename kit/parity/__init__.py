"""Comparing two runners on varied data. No torch."""
