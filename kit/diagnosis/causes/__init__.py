"""The searches that lead from where a fault shows to the thing to change."""
