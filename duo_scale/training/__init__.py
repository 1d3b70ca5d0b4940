"""The one training loop and the state it advances."""
