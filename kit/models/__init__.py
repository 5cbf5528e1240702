"""PyTorch models: loading them, calling them, and finding their inputs."""
