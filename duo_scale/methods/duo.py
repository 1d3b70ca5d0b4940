"""Duo: uniform-state diffusion whose training starts with the Gaussian curriculum."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING

from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion.latents import DenseLatents, SparseLatents, Trajectory
from duo_scale.diffusion.schedule import GaussianWindow, Level, temperature
from duo_scale.diffusion.truncation import top_k_needed
from duo_scale.methods.base import Batch
from duo_scale.methods.udlm import Udlm
from duo_scale.models.dit import Denoiser
from duo_scale.models.layers import SoftTokens

if TYPE_CHECKING:
    from duo_scale.config.training import Curriculum

log = logging.getLogger(__name__)


@register("duo")
class Duo(Udlm):
    """Trains on the paper's Eq. 15 over a window while the curriculum lasts, and on the bound after it."""

    title = "Duo"

    curriculum: Curriculum | None = None

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        if (tau := self._tau(batch.step)) is None:
            return super().loss(model, batch)
        level = self._window.at(batch.time)
        inputs, noisy = self._latents(batch, level, tau)
        return self._losses(model(inputs, level.alpha), batch, noisy, level.alpha, level.slope)

    def describe(self, step: int) -> dict[str, float]:
        if (tau := self._tau(step)) is None:
            return super().describe(step)
        low, high = self._window.alpha_range
        return {"tau": tau, "alpha_low": low, "alpha_high": high}

    def _tau(self, step: int) -> float | None:
        """Returns the curriculum's τ at this step, or None once the curriculum is over."""
        if self.curriculum is None or step >= self.curriculum.steps:
            return None
        return temperature(self.curriculum, step)

    @functools.cached_property
    def _window(self) -> GaussianWindow:
        assert self.curriculum is not None
        return GaussianWindow(self.curriculum.window, self.vocabulary.size)

    def _latents(self, batch: Batch, level: Level, tau: float) -> tuple[Tensor | SoftTokens, Tensor]:
        """Returns the network's input, and z = arg max w."""
        size = self.vocabulary.size
        if tau == 0:
            noisy = Trajectory.draw(batch.tokens, size, batch.noise).at(level.mu)
            return noisy, noisy
        if top_k := top_k_needed(tau, self._window.least_sigma, size):
            sparse = SparseLatents.draw(batch.tokens, level, tau, size, top_k, batch.noise)
            return sparse, sparse.tokens
        _announce_dense(self._window)
        dense = DenseLatents(batch.tokens, level, tau, size, batch.noise)
        return dense, dense.tokens


@functools.lru_cache(maxsize=1)
def _announce_dense(window: GaussianWindow) -> None:
    """Logs once for each run, as each has a window of its own."""
    log.info("τ is too warm to truncate, so the curriculum uses the slower dense softmax.")
