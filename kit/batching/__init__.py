"""Following a batch through a graph: `check` finds where it is held, and `fix` frees it."""
