"""MDLM's bound: the cross-entropy of the masked tokens, weighted by −α′/(1 − α)."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion import absorbing
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import FIRST_TIME, LEAST_ALPHA, LINEAR_SLOPE, linear_alpha
from duo_scale.methods.base import Batch, Bound
from duo_scale.methods.token_diffusion import TokenDiffusion
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import TokenLoss
from duo_scale.models.network import Cost, Network
from duo_scale.sampling.masked import MaskedSampler

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


def masked_loss(
    model: Denoiser, batch: Batch, mask: int, loss: TokenLoss, alpha: Tensor, scale: Tensor, noise: Noise
) -> tuple[Tensor, Tensor]:
    """Masks the batch at level `alpha`, and scores the masked tokens by `loss` times each row's `scale`."""
    noisy, hidden = absorbing.corrupt(batch.tokens, alpha, mask, noise)
    logits = model(noisy, alpha.clamp(min=LEAST_ALPHA)).without(mask)
    return logits.row_losses(loss, batch.tokens, hidden * scale[:, None], row_weights=batch.weights)


class MaskedBound(Bound):
    """The negative ELBO of masked diffusion.

    `paper` is the mean over t ∈ [0.001, 1], which leaves out both ends.
    `strict` goes on to where every token is masked, and adds the reconstruction term: a true bound.
    """

    has_rare_losses = True
    _loss: TokenLoss = staticmethod(cross_entropy)

    def __init__(self, mask: int, protocol: Protocol = "paper") -> None:
        self._mask = mask
        self._strict = protocol == "strict"

    @property
    def unscored(self) -> int:
        return self._mask

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self._strict:
            alpha = linear_alpha(FIRST_TIME + (1 - FIRST_TIME) * batch.time)
            scale = -LINEAR_SLOPE / (1 - alpha)
            return masked_loss(model, batch, self._mask, self._loss, alpha, scale, batch.noise)
        first_alpha = linear_alpha(torch.full_like(batch.time, FIRST_TIME))
        alpha = first_alpha * (1 - batch.time)
        scale = first_alpha / (1 - alpha)
        total, rows = masked_loss(model, batch, self._mask, self._loss, alpha, scale, batch.noise)
        end_noise = batch.noise.branch("reconstruction")
        end_total, end_rows = masked_loss(
            model, batch, self._mask, cross_entropy, first_alpha, torch.ones_like(first_alpha), end_noise
        )
        return total + end_total, rows + end_rows


def _hide_time(
    network: Network, inputs: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook that sets each row's α to 1, and that of each block. All else passes untouched."""
    tokens, alpha, *others = inputs
    if network.block_layout and options.get("context"):
        options = options | {"context": replace(options["context"], token_alpha=None)}
    return (tokens, torch.ones_like(alpha), *others), options


@register("mdlm")
class MaskedDiffusion(TokenDiffusion):
    """Absorbing noise, with its bound, ancestral sampler and SDTT. Override `loss` to train it otherwise."""

    title = "MDLM"
    process = "absorbing"
    sampler = MaskedSampler
    distiller = "sdtt"

    time_conditioning: bool = False

    def bound(self, protocol: Protocol) -> Bound:
        return MaskedBound(self.vocabulary.mask, protocol)

    def network(self) -> Network:
        network = super().network()
        if not self.time_conditioning:
            network.register_forward_pre_hook(_hide_time, with_kwargs=True)
        return network

    def scoring_cost(self, protocol: Protocol) -> Cost:
        return Cost(2, 2) if protocol == "strict" else Cost(1, 1)
