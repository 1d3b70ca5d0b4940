"""The duo-scale command."""
