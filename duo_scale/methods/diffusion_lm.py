"""Diffusion-LM (Li et al., 2022): Gaussian diffusion on learnt embeddings, which the network regresses.

z = √ᾱ·e + √(1 − ᾱ)·ε, with ᾱ = 1 − √(t + 1e-4). A rounding layer reads the token from z at t = 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.schedule import even_levels
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.diffusion_lm import DiffusionLMNetwork
from duo_scale.models.network import Cost, Network
from duo_scale.sampling.base import FREE, SampleBatch, Sampler
from duo_scale.sampling.draws import drawn, with_greedy_tail

# Where the authors' cap on the last step's noise leaves ᾱ.
_LEAST_SIGNAL = 2e-7


def _signal(t: Tensor) -> Tensor:
    """Returns ᾱ at time t."""
    return (1 - (t + 1e-4).sqrt()).clamp(min=_LEAST_SIGNAL)


def _noised(embedded: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    signal = _signal(t).view(-1, 1, 1)
    return signal.sqrt() * embedded + (1 - signal).sqrt() * noise


@dataclass(frozen=True)
class EmbeddingSteps(Bound):
    """The prior, one step's squared error and the rounding. Training gives every step the weight 1."""

    levels: int
    is_bound: bool

    def _choose_step(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's t, and the weight of its error.

        The bound draws steps by their importance. Drawn evenly, the first steps would swamp the rest.
        """
        if not self.is_bound:
            return (u * self.levels).ceil() / self.levels, torch.ones_like(u)
        signal = _signal(torch.arange(self.levels + 1, device=u.device).double() / self.levels)
        chances = torch.log1p(-signal).diff()
        snr_drops = -(signal / (1 - signal)).diff()
        step = torch.searchsorted(chances.cumsum(0), u * chances.sum()).clamp(max=self.levels - 1)
        return (step + 1).double() / self.levels, snr_drops[step] / 2 * chances.sum() / chances[step]

    def loss(self, model: DiffusionLMNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        t, weight = self._choose_step(batch.time)
        # The table exists only while the network runs, so `latents` looks the embeddings up.
        embedded = torch.empty(0)

        def latents(table: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal embedded
            embedded = F.embedding(batch.tokens, table)
            noise_t = batch.noise.normal("t", *embedded.shape[1:])
            noise_0 = batch.noise.normal("0", *embedded.shape[1:])
            return _noised(embedded, t, noise_t), _noised(embedded, 0 * t, noise_0)

        predicted, rounding = model(latents, t)
        error = (predicted - embedded).square().sum(-1).mean(1)
        if not self.is_bound:
            error = error / model.width
        last_signal = _signal(t.new_ones(()))
        prior = (last_signal * (embedded.square() - 1) - torch.log1p(-last_signal)).sum(-1).mean(1) / 2
        total, rows = rounding.row_losses(
            cross_entropy, batch.tokens, torch.ones_like(t), row_weights=batch.weights
        )
        gaussian_terms = weight * error + prior
        return total + gaussian_terms @ batch.weights, rows + gaussian_terms.detach()


class EmbeddingSampler(Sampler):
    """Ancestral sampling of the embeddings, and then one draw of the tokens from the rounding layer."""

    kind = "embedding-ancestral"

    def sample(self, model: DiffusionLMNetwork, batch: SampleBatch) -> Iterator[Tensor]:
        # There are no tokens until the end.
        blank = batch.masked()
        z = batch.noise.normal("start", batch.length, model.width)
        embeddings = torch.empty(0)

        def latents(table: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal embeddings
            embeddings = table
            return z, z

        # Copied once, as each such copy waits for the device.
        levels = z.new_tensor(batch.levels)
        for step in range(len(levels) - 1):
            times = 1 - levels[step : step + 2]
            signal_t, signal_s = _signal(times)
            predicted, _ = model(latents, times[0].expand(len(z)))
            # A given token is known, so its latents follow the true posterior.
            predicted = torch.where(batch.fixed[..., None] == FREE, predicted, embeddings[batch.fixed])
            # q(z_s | z_t, e), where `gained` is the share of the precision at s that t lacks.
            gained = 1 - signal_t / (1 - signal_t) * (1 - signal_s) / signal_s
            z = signal_s.sqrt() * ((1 - gained) * z / signal_t.sqrt() + gained * predicted)
            z += ((1 - signal_s) * gained).sqrt() * batch.noise.normal(f"{step}", *z.shape[1:])
            yield blank
        _, rounding = model(latents, z.new_zeros(len(z)))
        draws = batch.noise.uniform("draw", batch.length)
        yield batch.impose(drawn(rounding, draws, with_greedy_tail(batch, is_last_step=True)))

    def calls(self, batch: SampleBatch) -> int:
        return len(batch.levels)

    def cost(self, batch: SampleBatch) -> Cost:
        return Cost(self.calls(batch), 1)


@register("diffusion-lm")
class DiffusionLM(Method):
    """Gaussian diffusion on embeddings in discrete time, trained on the plain squared error."""

    title = "Diffusion-LM"
    process = "gaussian"
    sampler = EmbeddingSampler
    output = "embeddings"

    levels: int = setting(2000, gt=0)
    embedding_width: int = setting(128, gt=1)

    def network(self) -> Network:
        return DiffusionLMNetwork(self.dit, self.vocabulary.size, self.embedding_width)

    def bound(self, protocol: str) -> Bound:
        return EmbeddingSteps(self.levels, is_bound=True)

    def loss(self, model: DiffusionLMNetwork, batch: Batch) -> tuple[Tensor, Tensor]:
        return EmbeddingSteps(self.levels, is_bound=False).loss(model, batch)

    def sampling_levels(self, steps: int) -> list[float]:
        """Returns values of 1 − t, and not of ᾱ."""
        return even_levels(steps, self.levels)
