"""MDLM's bound: the cross-entropy of the masked tokens, weighted by −α′/(1 − α)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion import absorbing
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import FIRST_TIME, LEAST_ALPHA, LINEAR_SLOPE, linear_alpha
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import TokenLoss
from duo_scale.models.network import Cost, Network
from duo_scale.sampling.masked import MaskedSampler

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


def masked_loss(
    model: Denoiser, batch: Batch, mask: int, loss: TokenLoss, alpha: Tensor, scale: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """`loss` times each row's `scale`, on the tokens that level `alpha` hides."""
    noisy, hidden = absorbing.corrupt(batch.tokens, alpha, mask, noise)
    logits = model(noisy, alpha.clamp(min=LEAST_ALPHA)).without(mask)
    return logits.row_losses(loss, batch.tokens, hidden * scale[:, None], row_weights=batch.weights)


class MaskedBound(Bound):
    """`paper` is the mean over t ∈ [0.001, 1], which leaves out both ends.

    `strict` goes on to where every token is masked, and adds the reconstruction term: a true bound.
    """

    has_rare_losses = True
    _loss: TokenLoss = staticmethod(cross_entropy)

    def __init__(self, mask: int, protocol: Protocol = "paper") -> None:
        self._mask, self._strict = mask, protocol == "strict"

    @property
    def unscored(self) -> int:
        return self._mask

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self._strict:
            alpha = linear_alpha(FIRST_TIME + (1 - FIRST_TIME) * batch.time)
            scale = -LINEAR_SLOPE / (1 - alpha)
            return masked_loss(model, batch, self._mask, self._loss, alpha, scale, batch.noise)
        first = linear_alpha(torch.full_like(batch.time, FIRST_TIME))
        alpha, ones, other = (
            first * (1 - batch.time),
            torch.ones_like(first),
            batch.noise.branch("reconstruction"),
        )
        inner = masked_loss(model, batch, self._mask, self._loss, alpha, first / (1 - alpha), batch.noise)
        end = masked_loss(model, batch, self._mask, cross_entropy, first, ones, other)
        return inner[0] + end[0], inner[1] + end[1]


@register("mdlm")
class MaskedDiffusion(Method):
    """Absorbing noise, with its bound, ancestral sampler and SDTT. Override `loss` to train it otherwise."""

    title, process, sampler, distiller = "MDLM", "absorbing", MaskedSampler, "sdtt"

    time_conditioning: bool = False

    def bound(self, protocol: Protocol) -> Bound:
        return MaskedBound(self.vocabulary.mask, protocol)

    def network(self) -> Network:
        network = super().network()
        if not self.time_conditioning:
            network.register_forward_pre_hook(lambda _, inputs: (inputs[0], torch.ones_like(inputs[1])))
        return network

    def scoring_cost(self, protocol: Protocol) -> Cost:
        return Cost(2, 2) if protocol == "strict" else Cost(1, 1)
