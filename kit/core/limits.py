"""The limits past which the kit refuses a job. Each lies above what real models need."""

MAX_NODES = 500_000  # with subgraphs, and with a function's nodes counted at every call
MAX_NESTING = 64  # subgraphs and function calls inside each other
