"""Plaid's network: the DiT, denoising z = α·e(x) + σ·ε, with σ² = sigmoid(γ) and α² = 1 − σ².

It also owns the embeddings e and the schedule γ(t), which are learnt with it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from duo_scale.models.dit import DiTShape, Transformer
from duo_scale.models.head import Logits
from duo_scale.models.layers import TimeEmbedding

_INITIAL_ENDS = -3.0, 6.0
_SCHEDULE_UNITS = 1024
# The space must learn faster than the network. Under Adam, weights stored this much smaller do.
_STORAGE_SCALE = 10


def signal_and_noise(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns α and σ, shaped to multiply [rows, length, width]."""
    gamma = gamma.reshape(-1, 1, 1)
    return torch.sigmoid(-gamma).sqrt(), torch.sigmoid(gamma).sqrt()


@dataclass(frozen=True)
class Space:
    """The embeddings and the schedule as one call saw them. Being copies, they outlast FSDP's parameters."""

    table: Tensor  # [K, embedding width], rows of length 1
    ends: Tensor  # γ(0) and γ(1)
    units: Tensor  # [units, 3]

    def progress(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the share of the way from γ(0) to γ(1), a sum of rising tanh curves, and its slope in t."""
        steepness = F.softplus(self.units[:, 0])
        offset = self.units[:, 1]
        height = F.softplus(self.units[:, 2])
        with_ends = F.pad(F.pad(t, (1, 0)), (0, 1), value=1)
        curves = torch.tanh((with_ends[:, None] - 0.5) * steepness + offset)
        sums = curves @ height
        rise = sums[-1] - sums[0]
        share = (sums[1:-1] - sums[0]) / rise
        slope = (1 - curves[1:-1].square()) @ (height * steepness) / rise
        return share, slope

    def gamma(self, share: Tensor) -> Tensor:
        return torch.lerp(self.ends[0], self.ends[1], share)


class _LearntSpace(nn.Module):
    """Holds the parameters that a Space is made from."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(F.normalize(torch.randn(vocabulary, width), dim=-1) / _STORAGE_SCALE)
        self.ends = nn.Parameter(torch.tensor(_INITIAL_ENDS) / _STORAGE_SCALE)
        self.units = nn.Parameter(torch.randn(_SCHEDULE_UNITS, 3) / _STORAGE_SCALE)

    def forward(self) -> Space:
        # Sorted, for a falling schedule would make the bound negative.
        ends = (_STORAGE_SCALE * self.ends.double()).sort().values
        return Space(F.normalize(self.embedding, dim=-1), ends, _STORAGE_SCALE * self.units.double())


@dataclass(frozen=True, kw_only=True)
class Prediction(Logits):
    """The network's logits plus log q(z | x), so that an untrained network already weighs the evidence."""

    space: Space
    evidence: Tensor  # α/σ² · z

    def at(self, positions: Tensor | slice) -> Tensor:
        return super().at(positions) + self.evidence.flatten(0, 1)[positions] @ self.space.table.T


class GaussianDiT(Transformer):
    """The DiT, with noisy embeddings as its input in place of tokens."""

    space: _LearntSpace
    latent_embed: nn.Linear
    sigma_map: TimeEmbedding

    def __init__(self, shape: DiTShape, vocabulary: int, embedding_width: int) -> None:
        super().__init__(
            shape,
            vocabulary,
            causal=False,
            space=_LearntSpace(vocabulary, embedding_width),
            latent_embed=nn.Linear(embedding_width, shape.width, bias=False),
            sigma_map=TimeEmbedding(shape.time_width),
        )
        self.embedding_width = embedding_width

    def forward(self, latents: Callable[[Space], tuple[Tensor, Tensor]]) -> Prediction:
        """`latents` gives z and each row's γ. It is called here, where FSDP has gathered the space."""
        space = self.space()
        z, gamma = latents(space)
        alpha, sigma = signal_and_noise(gamma)
        dtype = space.table.dtype
        spread = (alpha.square() / z.shape[-1] + sigma.square()).sqrt()
        stream = self.latent_embed((z / spread).to(dtype))
        logits = self._run_blocks_and_head(stream, self.sigma_map(gamma.to(dtype)))
        return Prediction(**vars(logits), space=space, evidence=(alpha / sigma.square() * z).to(dtype))
