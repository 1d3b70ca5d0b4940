"""Drawing text from a network."""
