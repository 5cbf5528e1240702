"""What a model keeps between calls, as extra inputs and outputs of its file."""
