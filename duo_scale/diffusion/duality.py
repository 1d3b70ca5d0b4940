"""The operator T, which links the Gaussian process to the discrete one.

With w/σ = μ·onehot(x) + ε, arg max w is distributed as α·onehot(x) + (1 − α)/K, where α = T(μ).
Noise levels are passed around as γ = −2 ln μ.
"""

import functools
import math

import torch
from torch import Tensor

# The trapezoid rule converges geometrically on these smooth integrands: this step is exact to 1e-13.
_GRID_STEP = 1 / 32
_GRID_ENDS = -9.0, 14.0
_LEVELS_AT_ONCE = 4096
_GAMMA_RANGE = -10.0, 80.0


def signal(gamma: Tensor) -> Tensor:
    """Returns μ = ᾱ/σ."""
    return torch.exp(-gamma / 2)


def sigma(gamma: Tensor) -> Tensor:
    """Returns σ = √(1 − ᾱ²)."""
    return torch.sigmoid(gamma).sqrt()


def log_normal_density(value: Tensor) -> Tensor:
    return -(value**2) / 2 - math.log(2 * math.pi) / 2


@functools.cache
def _maximum_density(vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns grid points m, and the density there of the largest of K − 1 normals, times K/(K − 1) · dm."""
    points = torch.arange(*_GRID_ENDS, _GRID_STEP, dtype=torch.float64, device=device)
    log_density = log_normal_density(points) + (vocabulary - 2) * torch.special.log_ndtr(points)
    return points, vocabulary * log_density.exp() * _GRID_STEP


def discrete_level(mu: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Returns α = T(μ) and dα/dμ, in float64.

    x loses when μ + ε_x falls below the largest other coordinate M, so 1 − α = K/(K − 1) · E[Φ(M − μ)]. That
    is the paper's Eq. 10 integrated by parts. A batch needs one level a row, so they are integrated directly:
    no table.
    """
    points, weights = _maximum_density(vocabulary, mu.device)
    alphas = []
    slopes = []
    for levels in mu.double().flatten().split(_LEVELS_AT_ONCE):
        margin = points - levels[:, None]
        # erfc keeps its relative accuracy in the far tail, where α is close to 1.
        alphas.append(1 - (torch.erfc(-margin / math.sqrt(2)) / 2 * weights).sum(-1))
        slopes.append((log_normal_density(margin).exp() * weights).sum(-1))
    return torch.cat(alphas).view(mu.shape), torch.cat(slopes).view(mu.shape)


@functools.cache
def gamma_for(alpha: float, vocabulary: int) -> float:
    """Finds the γ at which T gives `alpha`, by bisection."""
    low, high = _GAMMA_RANGE
    while high - low > 1e-13:
        middle = (low + high) / 2
        level, _ = discrete_level(signal(torch.tensor(middle, dtype=torch.float64)), vocabulary)
        if level > alpha:
            low = middle
        else:
            high = middle
    return (low + high) / 2
