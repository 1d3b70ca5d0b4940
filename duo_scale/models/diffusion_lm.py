"""Diffusion-LM's network, which regresses clean embeddings from noisy ones."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from duo_scale.models.dit import DiTShape, Transformer
from duo_scale.models.head import Logits
from duo_scale.models.layers import TimeEmbedding
from duo_scale.models.output_layer import OutputLayer

# The network is told t on this scale, as the authors' is.
_TIME_SCALE = 1000

# It takes the table of embeddings, and returns z at time t and z at time 0.
MakeLatents = Callable[[Tensor], tuple[Tensor, Tensor]]


def _projection(in_width: int, hidden_width: int, out_width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_width, hidden_width), nn.Tanh(), nn.Linear(hidden_width, out_width))


class DiffusionLMNetwork(Transformer):
    """The DiT's blocks between two projections. Its output layer rounds an embedding to a token."""

    def __init__(self, shape: DiTShape, vocabulary: int, embedding_width: int) -> None:
        super().__init__(shape, vocabulary, causal=False)
        self.time = TimeEmbedding(shape.time_width)
        self.up = _projection(embedding_width, shape.width, shape.width)
        self.down = _projection(shape.width, shape.width, embedding_width)
        self.norm = nn.LayerNorm(shape.width)
        # Its weights are the embeddings too. Rounding then needs them large, so they cannot collapse.
        self.output_layer = OutputLayer(embedding_width, vocabulary)
        nn.init.normal_(self.output_layer.linear.weight)

    def forward(self, latents: MakeLatents, t: Tensor) -> tuple[Tensor, Logits]:
        """Returns the predicted embeddings, and the logits of rounding z at time 0.

        `latents` is called here, where FSDP has gathered the table.
        """
        rounding = self.logits(t.new_zeros(1, 1, self.width, dtype=torch.float32))
        z_t, z_0 = latents(rounding.weight.float())
        stream = self.up(z_t.float())
        time = self.time(_TIME_SCALE * t.float())
        for number in range(len(self.blocks)):
            stream = self.run_block(number, stream, time)
        predicted = self.down(self.norm(stream)).double()
        return predicted, replace(rounding, hidden=z_0.to(rounding.weight.dtype))

    def flops(self, length: int) -> int:
        projections = (*self.up.parameters(), *self.down.parameters())
        return super().flops(length) + 2 * length * sum(weight.numel() for weight in projections)
