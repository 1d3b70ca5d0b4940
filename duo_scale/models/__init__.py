"""The networks and their output layer."""
