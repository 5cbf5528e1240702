"""The edits under their released name. They live in `kit.graph.editing.edits`."""

from kit.graph.editing.edits import *  # noqa: F403
