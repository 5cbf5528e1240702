"""Results as text, HTML and plots. No torch."""
