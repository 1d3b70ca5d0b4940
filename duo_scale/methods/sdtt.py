"""Self-distillation through time: in one step, a masked student learns what its teacher says in two."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from duo_scale.diffusion import absorbing
from duo_scale.diffusion.categorical import DIVERGENCES
from duo_scale.diffusion.schedule import linear_alpha
from duo_scale.methods.base import Batch
from duo_scale.models.dit import Denoiser
from duo_scale.sampling.masked import unmask

if TYPE_CHECKING:
    from duo_scale.config.training import Distillation


class TwoStepObjective:
    """One round. A token's target is the teacher's prediction in the step that unmasked it, or the last."""

    def __init__(self, settings: Distillation, round_number: int, teacher: Denoiser, mask: int) -> None:
        self._teacher, self._mask = teacher, mask
        self._delta = settings.delta_in(round_number)
        self._divergence = DIVERGENCES[settings.kl]

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        mask = self._mask
        alpha, halfway = self._levels(batch)
        noisy, hidden = absorbing.corrupt(batch.tokens, alpha, mask, batch.noise)
        # Worked out on the host, which would otherwise wait to learn which tokens need the teacher's logits.
        lifted = self._lifted_halfway(batch.on_host() if batch.on_host else batch)
        with torch.no_grad():
            first = self._teacher(noisy, alpha).without(mask)
            cleaner = unmask(first, noisy, lifted, batch.noise.branch("teacher"))
            second = self._teacher(cleaner, halfway)
            # Both calls end in the same linear layer, so choosing hidden states chooses logits.
            target = replace(
                first, hidden=torch.where((cleaner == mask)[..., None], second.hidden, first.hidden)
            )
        prediction = model(noisy, alpha).without(mask)
        return prediction.row_losses(self._divergence, target, hidden.double(), row_weights=batch.weights)

    def _levels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each row's α before and after the teacher's first step."""
        t = self._delta + (1 - self._delta) * batch.time
        return linear_alpha(t), linear_alpha(t - self._delta / 2)

    def _lifted_halfway(self, batch: Batch) -> Tensor:
        """Marks the tokens that the teacher's first step unmasks."""
        alpha, halfway = self._levels(batch)
        noisy, _ = absorbing.corrupt(batch.tokens, alpha, self._mask, batch.noise)
        moves = batch.noise.branch("teacher").uniform("move", noisy.shape[1])
        return (noisy == self._mask) & (moves < absorbing.unmasking(alpha, halfway)[:, None])

    def describe(self, step: int) -> dict[str, float]:
        return {"delta": self._delta}
