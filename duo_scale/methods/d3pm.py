"""D3PM's bounds: the sum of each step's KL, estimated from one step a row.

The steps span α = 1 to 0, so no end is left out and both protocols agree. Training adds `auxiliary` times the
cross-entropy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.diffusion import absorbing, uniform
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.schedule import LEAST_ALPHA, Ladder
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.methods.mdlm import masked_loss
from duo_scale.models.dit import Denoiser
from duo_scale.sampling.masked import MaskedSampler
from duo_scale.sampling.uniform import UniformSampler


@dataclass(frozen=True)
class AbsorbingSteps(Bound):
    """The bound of absorbing diffusion in discrete time."""

    has_rare_losses = True

    schedule: Ladder
    mask: int
    auxiliary: float = 0

    @property
    def unscored(self) -> int:
        return self.mask

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        alpha_t, alpha_s = self.schedule.step_at(batch.time)
        scale = self.schedule.rungs * absorbing.unmasking(alpha_t, alpha_s) + self.auxiliary
        return masked_loss(model, batch, self.mask, cross_entropy, alpha_t, scale, batch.noise)


@dataclass(frozen=True)
class UniformSteps(Bound):
    """The bound of uniform diffusion in discrete time."""

    has_rare_losses = True

    schedule: Ladder
    auxiliary: float = 0

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        steps = self.schedule.rungs
        alpha_t, alpha_s = self.schedule.step_at(batch.time)
        noisy = uniform.corrupt(batch.tokens, alpha_t, model.vocabulary, batch.noise)
        auxiliary = torch.full_like(alpha_t, self.auxiliary / steps)
        total, rows = model(noisy, alpha_t.clamp(min=LEAST_ALPHA)).row_losses(
            uniform.step_divergence,
            batch.tokens,
            noisy,
            alpha_t,
            alpha_s,
            auxiliary,
            row_weights=batch.weights,
        )
        return steps * total, steps * rows


@register("d3pm-absorb")
class D3pmAbsorb(Method):
    """D3PM with a mask token and a linear schedule."""

    title = "D3PM Absorb"
    process = "absorbing"
    sampler = MaskedSampler

    levels: int = setting(1000, gt=0)
    # λ, the weight of the cross-entropy that training adds to the bound.
    auxiliary: float = setting(0.01, ge=0)

    @property
    def _schedule(self) -> Ladder:
        return Ladder(self.levels, cosine=False)

    def bound(self, protocol: str) -> Bound:
        return AbsorbingSteps(self._schedule, self.vocabulary.mask)

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        return AbsorbingSteps(self._schedule, self.vocabulary.mask, self.auxiliary).loss(model, batch)

    def sampling_levels(self, steps: int) -> list[float]:
        return self._schedule.levels(steps)


@register("d3pm-uniform")
class D3pmUniform(Method):
    """D3PM with uniform noise and a cosine schedule."""

    title = "D3PM Uniform"
    process = "uniform"
    sampler = UniformSampler

    levels: int = setting(1000, gt=0)
    auxiliary: float = setting(0.0, ge=0)

    @property
    def _schedule(self) -> Ladder:
        return Ladder(self.levels, cosine=True)

    def bound(self, protocol: str) -> Bound:
        return UniformSteps(self._schedule)

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        return UniformSteps(self._schedule, self.auxiliary).loss(model, batch)

    def sampling_levels(self, steps: int) -> list[float]:
        return self._schedule.levels(steps)
