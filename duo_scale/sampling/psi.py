"""Ψ-samplers and ReMDM: ancestral steps that put some noise back, so that the model can mend its text.

Every marginal stays that of the forward process, whatever the schedule.
"""

from abc import abstractmethod
from itertools import pairwise
from typing import Literal

import torch

from duo_scale.config.components import added_setting, register
from duo_scale.sampling.base import AncestralSampler, SampleBatch
from duo_scale.sampling.masked import MaskedSampler
from duo_scale.sampling.uniform import UniformSampler

# The schedules that read each setting.
_READ_BY = {"eta": ("cap", "rescale", "loop"), "kappa": ("constant",), "hold": ("loop",), "during": ("loop",)}


class Renoising(AncestralSampler):
    """The schedules of σ, the chance of putting noise back, that the Ψ-sampler and ReMDM share."""

    schedule: Literal["cap", "rescale", "loop", "constant"] = "cap"
    eta: float = added_setting(0.01, ge=0, le=1)
    kappa: float = added_setting(0.99, ge=0, le=1)
    # The loop holds α at this value, between these shares of the steps.
    hold: float = added_setting(0.9, gt=0.001, lt=0.999)
    during: tuple[float, float] = added_setting((0.45, 0.95))

    def __post_init__(self) -> None:
        for name, schedules in _READ_BY.items():
            if self.schedule not in schedules and getattr(self, name) != getattr(Renoising, name):
                raise ValueError(f"{name} has an effect only with the schedule {' or '.join(schedules)}")
        if not 0 < self.during[0] < self.during[1] < 1:
            raise ValueError("during needs two shares of the steps, rising, between 0 and 1")

    @abstractmethod
    def _most_sigma(self, remdm_limit: float, alpha_s: float) -> float:
        """Returns the largest σ that keeps the marginals of this sampler's process."""

    def moves(self, batch: SampleBatch) -> list[tuple[float, float]]:
        if self.schedule != "loop":
            return super().moves(batch)
        first = batch.levels[0]
        last = max(batch.levels[-2], self.hold)
        start, end = self.during
        shares = torch.linspace(0, 1, self.calls(batch), dtype=torch.float64)
        # α rises to `hold` before the loop, and goes on from there after it.
        left_before_loop = (1 - shares / start).clamp(min=0)
        done_after_loop = ((shares - end) / (1 - end)).clamp(min=0)
        levels = self.hold - (self.hold - first) * left_before_loop + (last - self.hold) * done_after_loop
        return list(pairwise([first, *levels[1:].tolist(), 1.0]))

    def sigma(self, alpha_t: float, alpha_s: float) -> float:
        if alpha_s == 1:
            return 0.0
        remdm_limit = min(1, (1 - alpha_s) / alpha_t) if alpha_t else 1
        wanted = {
            "cap": self.eta,
            "rescale": self.eta * remdm_limit,
            "loop": self.eta if alpha_t == alpha_s else 0.0,
            "constant": (1 - self.kappa) * (1 - alpha_s),
        }
        return min(wanted[self.schedule], self._most_sigma(remdm_limit, alpha_s))


@register("psi")
class Psi(Renoising, UniformSampler):
    """The Ψ-sampler of uniform diffusion, which replaces some tokens with noise in each step."""

    def _most_sigma(self, remdm_limit: float, alpha_s: float) -> float:
        """Returns the largest σ, at which κ reaches 0."""
        return 1 - alpha_s


@register("remdm")
class Remdm(Renoising, MaskedSampler):
    """ReMDM, which masks some tokens again in each step of masked diffusion."""

    # SEDD's scores of a masked token are its logits, up to a constant.
    reads = None

    def _most_sigma(self, remdm_limit: float, alpha_s: float) -> float:
        """At this σ, every masked token is unmasked to make up for the new masks."""
        return remdm_limit
