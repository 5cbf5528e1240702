"""Finding out what a model takes by calling it and watching."""
