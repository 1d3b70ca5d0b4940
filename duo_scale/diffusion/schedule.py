"""Which noise level a time u in [0, 1] stands for, and which τ a step uses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from duo_scale.config.method import Curriculum, Window
from duo_scale.diffusion.duality import discrete_level, gamma_for, sigma, signal
from duo_scale.errors import UserError

# The authors' discrete schedule is α = 1 − 0.999 t, trained and scored on t ∈ [0.001, 1].
LINEAR_SLOPE = -0.999
FIRST_TIME = 0.001

# Closer to 0 or 1 than this, α has too few digits left for the loss, which divides by α and 1 − α.
_ALPHA_MARGIN = 1e-12


def linear_alpha(t: Tensor) -> Tensor:
    return 1 + LINEAR_SLOPE * t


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
        width = self._ends[1] - self._ends[0]
        gamma, gamma_slope = self._gamma(self._ends[0] + width * u)
        mu = signal(gamma)
        alpha, alpha_by_mu = discrete_level(mu, self._vocabulary)
        return Level(mu, sigma(gamma), alpha, alpha_by_mu * (-mu / 2) * gamma_slope * width)

    def _gamma(self, position: Tensor) -> tuple[Tensor, Tensor | float]:
        """γ = ln((1 − ᾱ²)/ᾱ²) and its derivative in the window's own variable."""
        if not self._window.t:
            return position, 1.0
        t = position
        if self._window.linear_in == "variance":
            return torch.logit(t), 1 / (t * (1 - t))
        return torch.log(t * (2 - t) / (1 - t) ** 2), 2 / (t * (2 - t) * (1 - t))


def temperature(curriculum: Curriculum, step: int) -> float:
    """τ for the update that follows `step` finished ones."""
    if step >= curriculum.steps:
        return 0.0
    first, last, done = curriculum.tau, curriculum.final_tau, step / curriculum.steps
    match curriculum.schedule:
        case "constant":
            return first
        case "linear":
            return first + (last - first) * done
        case "log-linear":
            return first * (last / first) ** done
        case "cosine":
            return last + (first - last) * (1 + math.cos(math.pi * done)) / 2
