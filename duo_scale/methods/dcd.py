"""Dual Consistency Distillation: the student at z_t learns what the teacher says at the cleaner z_s."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion.categorical import DIVERGENCES
from duo_scale.diffusion.latents import Trajectory
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import ProgressiveDistiller
from duo_scale.models.dit import Denoiser


@register("dcd")
class Dcd(ProgressiveDistiller):
    """Takes t = min(u + Δ, 1) and s = t − Δ, and both latents from one Gaussian trajectory."""

    title = "DCD"

    def losses(self, networks: Mapping[str, Denoiser], batch: Batch) -> dict[str, Tensor]:
        t = (batch.time + self.gap).clamp(max=1)
        noisier = self._levels.at(t)
        cleaner = self._levels.at(t - self.gap)
        trajectory = Trajectory.draw(batch.tokens, self.method.vocabulary.size, batch.noise)
        with torch.no_grad():
            target = networks["teacher"](trajectory.at(cleaner.mu), cleaner.alpha)
        prediction = networks["student"](trajectory.at(noisier.mu), noisier.alpha)
        divergence = DIVERGENCES[self.kl]
        loss, _ = prediction.row_losses(divergence, target, torch.ones_like(t), row_weights=batch.weights)
        return {"student": loss}

    def check(self) -> None:
        GaussianWindow(self.window, self.method.vocabulary.size)

    @functools.cached_property
    def _levels(self) -> GaussianWindow:
        return GaussianWindow(self.window, self.method.vocabulary.size)
