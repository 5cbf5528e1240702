"""The notebooks, and what they need."""
