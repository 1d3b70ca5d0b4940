"""Runs, their checkpoints and results, and where each came from."""
