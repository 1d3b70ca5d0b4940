"""Gaussian latents w/σ = μ·onehot(x) + ε, without a tokens × K tensor.

The K − 1 coordinates other than x are exchangeable, so the largest few can be drawn directly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import Level

# Part of the experiment: a row's dense noise is drawn in pieces of this many numbers.
DENSE_CHUNK = 2**24


def draw_top_k(clean: Tensor, vocabulary: int, count: int, noise: Noise) -> tuple[Tensor, Tensor]:
    """Draws the ids and ε of the `count` largest coordinates other than x. Both are [rows, length, count]."""
    shape = clean.shape[1], count
    remaining = vocabulary - 1 - torch.arange(count, device=clean.device)
    # These are descending uniform order statistics, taken through the upper tail to keep their precision.
    # The labels seed the noise, so stored runs depend on their spelling.
    log_uniform = (noise.uniform("rival values", *shape).log() / remaining).cumsum(-1)
    values = -torch.special.ndtri(-torch.expm1(log_uniform))
    # Each draw is a position among the ids still free; stepping over the earlier ones makes it an id.
    ids = torch.cat([clean[..., None], noise.integers("rival ids", remaining, *shape)], -1)
    for earlier in reversed(range(count)):
        later = ids[..., earlier + 1 :]
        later += later >= ids[..., earlier : earlier + 1]
    return ids[..., 1:], values


@dataclass(frozen=True)
class Trajectory:
    """arg max(μ·onehot(x) + ε) at every μ, for one ε. It jumps once, from x to the top other token."""

    clean: Tensor
    other: Tensor
    jump: Tensor  # the μ below which the other token wins

    @classmethod
    def draw(cls, clean: Tensor, vocabulary: int, noise: Noise) -> "Trajectory":
        ids, values = draw_top_k(clean, vocabulary, 1, noise)
        return cls(clean, ids[..., 0], values[..., 0] - noise.normal("own", clean.shape[1]))

    def at(self, mu: Tensor) -> Tensor:
        """Returns the noisy tokens at each row's μ."""
        return torch.where(mu[:, None] > self.jump, self.clean, self.other)


@dataclass(frozen=True)
class SparseLatents:
    """softmax(w/τ) over x and the top k other tokens."""

    tokens: Tensor  # arg max w
    ids: Tensor
    weights: Tensor

    @classmethod
    def draw(
        cls, clean: Tensor, level: Level, tau: float, vocabulary: int, top_k: int, noise: Noise
    ) -> "SparseLatents":
        ids, values = draw_top_k(clean, vocabulary, top_k, noise)
        own = level.mu[:, None] + noise.normal("own", clean.shape[1])
        tokens = torch.where(own > values[..., 0], clean, ids[..., 0])
        logits = torch.cat([own[..., None], values], -1) * (level.sigma[:, None, None] / tau)
        return cls(tokens, torch.cat([clean[..., None], ids], -1), logits.softmax(-1))

    def embed(self, table: Tensor) -> Tensor:
        weights = self.weights.flatten(0, 1).to(table.dtype)
        bags = F.embedding_bag(self.ids.flatten(0, 1), table, mode="sum", per_sample_weights=weights)
        return bags.unflatten(0, self.tokens.shape)


class DenseLatents:
    """softmax(w/τ) over the whole vocabulary, for a τ too high to truncate.

    No chunk of w is kept: each is drawn again, from its row's seed, when it is needed.
    """

    def __init__(self, clean: Tensor, level: Level, tau: float, vocabulary: int, noise: Noise) -> None:
        self._clean = clean
        self._vocabulary = vocabulary
        self._mu = level.mu.float()
        self._sharpness = (level.sigma / tau).float()
        self._seeds = noise.seeds("dense").tolist()
        self.tokens = torch.cat([values.argmax(-1) for _, values in self._chunks()]).view(clean.shape)

    def _chunks(self) -> Iterator[tuple[int, Tensor]]:
        """Yields a row's number and w/σ for a few of its tokens, in order."""
        device = self._clean.device
        for row, seed in enumerate(self._seeds):
            generator = torch.Generator(device).manual_seed(seed)
            for clean in self._clean[row].split(max(1, DENSE_CHUNK // self._vocabulary)):
                values = torch.randn(len(clean), self._vocabulary, generator=generator, device=device)
                yield row, values.scatter_add_(1, clean[:, None], self._mu[row].expand(len(clean), 1))

    def weights(self) -> Iterator[Tensor]:
        """Yields the softmax, a few tokens at a time, in order."""
        for row, values in self._chunks():
            yield values.mul_(self._sharpness[row]).softmax(-1)

    def embed(self, table: Tensor) -> Tensor:
        return _DenseEmbedding.apply(table, self).unflatten(0, self.tokens.shape)


class _DenseEmbedding(torch.autograd.Function):
    """Multiplies the softmax by the table, and draws the softmax again for the backward pass."""

    @staticmethod
    def forward(context: Any, table: Tensor, latents: DenseLatents) -> Tensor:
        context.latents = latents
        context.table_shape = table.shape
        return torch.cat([weights.to(table.dtype) @ table for weights in latents.weights()])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(context.table_shape)
        start = 0
        for weights in context.latents.weights():
            total.addmm_(weights.T.to(total.dtype), gradient[start : start + len(weights)])
            start += len(weights)
        return total, None
