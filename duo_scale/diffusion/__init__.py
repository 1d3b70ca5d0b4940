"""The equations of uniform-state diffusion and of its Gaussian twin."""
