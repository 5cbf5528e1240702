"""Calling the user's model: borrowing it, making its arguments, and running it on arrays."""
