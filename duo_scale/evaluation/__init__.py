"""Likelihood bounds, judges and sample statistics."""
