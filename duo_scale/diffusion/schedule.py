"""Which noise level a time u in [0, 1] stands for, and which τ a step uses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from duo_scale.diffusion.duality import discrete_level, gamma_for, sigma, signal
from duo_scale.errors import UserError

if TYPE_CHECKING:
    from duo_scale.config.training import Curriculum, Window

# The authors' discrete schedule is α = 1 − 0.999 t, trained and scored on t ∈ [0.001, 1].
LINEAR_SLOPE = -0.999
FIRST_TIME = 0.001
# The network's time input is −ln α, so it is told no α below this.
LEAST_ALPHA = 0.001
_LAST_SAMPLED_TIME = 1e-5
_COSINE_OFFSET = 0.008

# Closer to 0 or 1 than this, α has too few digits left for the loss, which divides by α and 1 − α.
_ALPHA_MARGIN = 1e-12


def linear_alpha(t: Tensor) -> Tensor:
    """Returns α at time t under the authors' linear schedule."""
    return 1 + LINEAR_SLOPE * t


def linear_levels(steps: int) -> list[float]:
    """Returns a sampler's α. The steps end just short of clean text, and one more removes the rest."""
    times = torch.linspace(1, _LAST_SAMPLED_TIME, steps + 1, dtype=torch.float64)
    return [*linear_alpha(times).tolist(), 1.0]


def _cosine(t: Tensor) -> Tensor:
    return torch.sin((1 - t) / (1 + _COSINE_OFFSET) * math.pi / 2)


def even_levels(steps: int, levels: int) -> list[float]:
    """Returns evenly spaced multiples of 1/`levels` from 0 to 1, for at most `levels` steps."""
    steps = min(steps, levels)
    return [round(step * levels / steps) / levels for step in range(steps + 1)]


@dataclass(frozen=True)
class Ladder:
    """D3PM's schedule in discrete time: α falls from 1 to 0 in `rungs` steps, linearly or on a cosine."""

    rungs: int
    cosine: bool

    def alpha(self, rung: Tensor) -> Tensor:
        t = rung.double() / self.rungs
        if not self.cosine:
            return 1 - t
        return _cosine(t) / _cosine(0 * t)

    def step_at(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Returns α_t and α_s of the step that u falls in."""
        lower = (u * self.rungs).floor().clamp(max=self.rungs - 1)
        return self.alpha(lower + 1), self.alpha(lower)

    def levels(self, steps: int) -> list[float]:
        """Returns a sampler's α, at evenly spaced steps of the schedule and at most all of them."""
        rungs = torch.linspace(self.rungs, 0, min(steps, self.rungs) + 1, dtype=torch.float64)
        return self.alpha(rungs.round()).tolist()


@dataclass(frozen=True)
class Level:
    """One noise level a row, in both processes."""

    mu: Tensor
    sigma: Tensor
    alpha: Tensor
    slope: Tensor  # dα/du, so the mean loss over u is the integral over the window


class GaussianWindow:
    """Spreads u over a window: evenly in t if it was given in t, and otherwise evenly in γ."""

    def __init__(self, window: Window, vocabulary: int) -> None:
        self._window = window
        self._vocabulary = vocabulary
        if window.alpha:
            self._ends = gamma_for(window.alpha[1], vocabulary), gamma_for(window.alpha[0], vocabulary)
        else:
            self._ends = window.t or window.gamma or (0.0, 0.0)
        ends = self.at(torch.tensor([1.0, 0.0], dtype=torch.float64))
        self.alpha_range: tuple[float, float] = tuple(ends.alpha.tolist())
        self.least_sigma = float(ends.sigma[1])
        low, high = self.alpha_range
        if not _ALPHA_MARGIN < low < high < 1 - _ALPHA_MARGIN:
            raise UserError(
                f"the window {window.model_dump(exclude_defaults=True)} is impossible with {vocabulary} "
                f"tokens: it spans α = [{max(low, 0):.3g}, {high:.3g}], and both ends must be clear of 0 and "
                "1. Narrow it, or give it in alpha"
            )

    def at(self, u: Tensor) -> Level:
        """Returns the noise level that each u in [0, 1] stands for."""
        width = self._ends[1] - self._ends[0]
        gamma, gamma_slope = self._gamma(self._ends[0] + width * u)
        mu = signal(gamma)
        alpha, alpha_by_mu = discrete_level(mu, self._vocabulary)
        return Level(mu, sigma(gamma), alpha, alpha_by_mu * (-mu / 2) * gamma_slope * width)

    def _gamma(self, position: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns γ = ln((1 − ᾱ²)/ᾱ²) and its derivative in the window's own variable."""
        if not self._window.t:
            return position, 1.0
        t = position
        if self._window.linear_in == "variance":
            return torch.logit(t), 1 / (t * (1 - t))
        return torch.log(t * (2 - t) / (1 - t) ** 2), 2 / (t * (2 - t) * (1 - t))


def temperature(curriculum: Curriculum, step: int) -> float:
    """Returns τ for the update that follows `step` finished ones."""
    if step >= curriculum.steps:
        return 0.0
    first = curriculum.tau
    last = curriculum.final_tau
    done = step / curriculum.steps
    match curriculum.schedule:
        case "constant":
            return first
        case "linear":
            return first + (last - first) * done
        case "log-linear":
            return first * (last / first) ** done
        case "cosine":
            return last + (first - last) * (1 + math.cos(math.pi * done)) / 2
