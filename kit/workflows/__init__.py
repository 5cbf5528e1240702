"""The public verbs, each a sequence of steps from the layers below."""
