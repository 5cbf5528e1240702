"""A model's layers beside a file's values."""
