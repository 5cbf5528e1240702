"""Small changes to a graph, as plain data that can be shown, tried and applied."""
