"""From text to packed rows, and from packed rows to batches."""
