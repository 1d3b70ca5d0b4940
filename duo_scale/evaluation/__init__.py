"""Likelihood bounds and sample statistics."""
