"""Train, distil and evaluate Duo diffusion language models."""
