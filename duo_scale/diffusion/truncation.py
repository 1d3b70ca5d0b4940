"""Choosing k for the curriculum's top-k softmax."""

import functools
import math

import torch
from torch.special import log_ndtr

from duo_scale.diffusion.duality import log_normal_density

# The most softmax mass that an average token may lose. bfloat16 itself resolves 4e-3.
NEGLECTED_MASS = 1e-5

_CANDIDATE_KS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_BINS_PER_OCTAVE = 4


def top_k_needed(tau: float, sigma: float, vocabulary: int) -> int | None:
    """Returns the least k that loses at most NEGLECTED_MASS, or None if only the dense softmax does."""
    # Rounding σ/τ down errs on the safe side, and lets an annealed τ reuse the answer.
    sharpness = min(sigma / tau, 2.0**24)
    return _top_k_in_bin(math.floor(math.log2(sharpness) * _BINS_PER_OCTAVE), vocabulary)


@functools.cache
def _top_k_in_bin(sharpness_bin: int, vocabulary: int) -> int | None:
    sharpness = 2 ** (sharpness_bin / _BINS_PER_OCTAVE)
    for count in _CANDIDATE_KS:
        if count >= vocabulary - 1:
            return vocabulary - 1
        if neglected_mass_bound(count, sharpness, vocabulary) <= NEGLECTED_MASS:
            return count
    return None


def neglected_mass_bound(count: int, sharpness: float, vocabulary: int) -> float:
    """Bounds the mean softmax mass outside the top `count` other tokens, with s = σ/τ.

    It is E[Σ_{i>k} exp(s·(ε₍ᵢ₎ − ε₍₁₎))], by quadrature: rare near-ties carry this mean, and simulation
    misses them. Given the first neglected value y, the values above and below it are independent.
    """
    others = vocabulary - 1
    step = 0.02
    below = others - count - 1
    y = torch.arange(-7, 8, step, dtype=torch.float64)
    log_ways = math.lgamma(others + 1) - math.lgamma(count + 1) - math.lgamma(below + 1)
    density = (log_ways + log_normal_density(y) + count * log_ndtr(-y) + below * log_ndtr(y)).exp()
    matters = density > 1e-30
    y = y[matters]
    density = density[matters]

    # The neglected mass relative to y's own: 1 + below · E[exp(s·(ε − y)) | ε < y].
    erfcx = torch.special.erfcx
    neglected = 1 + below * erfcx((sharpness - y) / math.sqrt(2)) / erfcx(-y / math.sqrt(2))

    # y's mass relative to the winner's: E[exp(−s·lead)] = ∫ exp(−v) P(lead < v/s) dv, over ln v.
    log_step = 0.05
    v = torch.arange(-12, 7, log_step, dtype=torch.float64).exp()
    within = -torch.expm1(log_ndtr(-y[:, None] - v / sharpness) - log_ndtr(-y)[:, None])
    discount = (within**count * torch.exp(-v) * v).sum(-1) * log_step
    return float((density * neglected * discount).sum() * step)
