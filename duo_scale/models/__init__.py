"""The denoising network and its output layer."""
