"""Uniform-state diffusion: the bound that UDLM trains on, and that Duo is scored on."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from torch import Tensor

from duo_scale.config.components import added_setting, register
from duo_scale.diffusion import uniform
from duo_scale.diffusion.schedule import FIRST_TIME, LINEAR_SLOPE, linear_alpha
from duo_scale.methods.base import Batch, Bound
from duo_scale.methods.token_diffusion import TokenDiffusion
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits, TokenLoss
from duo_scale.models.network import Cost
from duo_scale.sampling.uniform import UniformSampler

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


class UniformBound(Bound):
    """The negative ELBO at τ = 0.

    `paper` is the mean of Eq. 5 over t ∈ [0.001, 1], which leaves out both ends and reads slightly low.
    `strict` integrates over the same range and adds the reconstruction and prior terms: a true bound.
    """

    has_rare_losses = True
    _loss: TokenLoss = staticmethod(uniform.nelbo)
    _reconstruction: TokenLoss = staticmethod(uniform.reconstruction)

    def __init__(self, protocol: Protocol = "paper") -> None:
        self._strict = protocol == "strict"

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        alpha = linear_alpha(FIRST_TIME + (1 - FIRST_TIME) * batch.time)
        time_range = 1 - FIRST_TIME if self._strict else 1
        slope = torch.full_like(alpha, LINEAR_SLOPE * time_range)
        noisy = uniform.corrupt(batch.tokens, alpha, model.vocabulary, batch.noise)
        total, rows = model(noisy, alpha).row_losses(
            self._loss, batch.tokens, noisy, alpha, slope, row_weights=batch.weights
        )
        if not self._strict:
            return total, rows
        ends_total, ends_rows = self._end_terms(model, batch)
        return total + ends_total, rows + ends_rows

    def _end_terms(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the reconstruction term plus the prior term, in the form that `loss` does."""
        alpha = linear_alpha(torch.full_like(batch.time, FIRST_TIME))
        noisy = uniform.corrupt(batch.tokens, alpha, model.vocabulary, batch.noise.branch("reconstruction"))
        total, rows = model(noisy, alpha).row_losses(
            self._reconstruction, batch.tokens, noisy, alpha, row_weights=batch.weights
        )
        prior = uniform.prior_divergence(linear_alpha(torch.ones_like(alpha)), model.vocabulary)
        if batch.given is not None:
            prior = prior * (~batch.given).double().mean(1)
        return total + (prior * batch.weights).sum(), rows + prior


class UniformDiffusion(TokenDiffusion):
    """Uniform noise, with its bound, ancestral sampler and DCD. Override `loss` to train it otherwise."""

    process = "uniform"
    sampler = UniformSampler
    distiller: ClassVar[str | None] = "dcd"

    def bound(self, protocol: Protocol) -> Bound:
        return UniformBound(protocol)

    def describe(self, step: int) -> dict[str, float]:
        low, high = linear_alpha(torch.tensor([1, FIRST_TIME], dtype=torch.float64)).tolist()
        return {"tau": 0.0, "alpha_low": low, "alpha_high": high}

    def scoring_cost(self, protocol: Protocol) -> Cost:
        """Counts a second network call under the strict protocol, for the reconstruction term."""
        return Cost(2, 2) if protocol == "strict" else Cost(1, 1)


@register("udlm")
class Udlm(UniformDiffusion):
    """Uniform diffusion with no curriculum, trained on the bound or on the posterior's cross-entropy."""

    title = "UDLM"

    training_loss: Literal["bound", "cross-entropy"] = added_setting("bound")

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        alpha = linear_alpha(FIRST_TIME + (1 - FIRST_TIME) * batch.time)
        noisy = uniform.corrupt(batch.tokens, alpha, model.vocabulary, batch.noise)
        return self._losses(model(noisy, alpha), batch, noisy, alpha, torch.full_like(alpha, LINEAR_SLOPE))

    def _losses(
        self, logits: Logits, batch: Batch, noisy: Tensor, alpha: Tensor, slope: Tensor
    ) -> tuple[Tensor, Tensor]:
        arguments = batch.tokens, noisy, alpha
        if self.training_loss == "bound":
            return logits.row_losses(uniform.nelbo, *arguments, slope, row_weights=batch.weights)
        return logits.row_losses(uniform.posterior_cross_entropy, *arguments, row_weights=batch.weights)
