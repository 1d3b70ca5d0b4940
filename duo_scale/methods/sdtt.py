"""Self-distillation through time: in one step, a masked student learns what its teacher says in two."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion import absorbing
from duo_scale.diffusion.categorical import DIVERGENCES
from duo_scale.diffusion.schedule import linear_alpha
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import ProgressiveDistiller
from duo_scale.models.dit import Denoiser
from duo_scale.models.network import Cost
from duo_scale.sampling.masked import unmask


@register("sdtt")
class Sdtt(ProgressiveDistiller):
    """A token's target is the teacher's prediction in the step that unmasked it, or else in the last."""

    title = "SDTT"
    processes = ("absorbing",)

    def losses(self, networks: Mapping[str, Denoiser], batch: Batch) -> dict[str, Tensor]:
        mask = self.method.vocabulary.mask
        alpha, halfway = self._levels(batch)
        noisy, hidden = absorbing.corrupt(batch.tokens, alpha, mask, batch.noise)
        # Worked out on the host, which would otherwise wait to learn which tokens need the teacher's logits.
        lifted = self._lifted_halfway(batch.on_host() if batch.on_host else batch)
        with torch.no_grad():
            first = networks["teacher"](noisy, alpha).without(mask)
            cleaner = unmask(first, noisy, lifted, batch.noise.branch("teacher"))
            second = networks["teacher"](cleaner, halfway)
            # Both calls end in the same linear layer, so choosing hidden states chooses logits.
            target = replace(
                first, hidden=torch.where((cleaner == mask)[..., None], second.hidden, first.hidden)
            )
        prediction = networks["student"](noisy, alpha).without(mask)
        divergence = DIVERGENCES[self.kl]
        loss, _ = prediction.row_losses(divergence, target, hidden.double(), row_weights=batch.weights)
        return {"student": loss}

    def cost(self) -> Cost:
        """The teacher is called twice, and its logits are made once."""
        return Cost(5, 4)

    def _levels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each row's α before and after the teacher's first step."""
        t = self.gap + (1 - self.gap) * batch.time
        return linear_alpha(t), linear_alpha(t - self.gap / 2)

    def _lifted_halfway(self, batch: Batch) -> Tensor:
        """Marks the tokens that the teacher's first step unmasks."""
        alpha, halfway = self._levels(batch)
        noisy, _ = absorbing.corrupt(batch.tokens, alpha, self.method.vocabulary.mask, batch.noise)
        moves = batch.noise.branch("teacher").uniform("move", noisy.shape[1])
        return (noisy == self.method.vocabulary.mask) & (moves < absorbing.unmasking(alpha, halfway)[:, None])
