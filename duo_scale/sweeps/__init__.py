"""Sweeps: the space of settings, the search, shared steps, early stopping and the ranking."""
