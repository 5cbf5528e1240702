"""`time_it` and its result."""
