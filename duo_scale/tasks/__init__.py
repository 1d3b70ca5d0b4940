"""Units of work that every backend runs in the same way."""
