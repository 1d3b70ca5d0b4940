"""Uniform-state diffusion: q(z | x) = α·onehot(x) + (1 − α)/K.

Losses take logits [tokens, K] and one value a token for everything else. Sums over K run in the logits'
type. The terms they are combined with nearly cancel, so that part runs in float64.
"""

import torch
from torch import Tensor

from duo_scale.diffusion.noise import Noise


def corrupt(clean: Tensor, alpha: Tensor, vocabulary: int, noise: Noise) -> Tensor:
    """A draw from q(z | x), for tokens [rows, length] and one α a row."""
    length = clean.shape[1]
    kept = noise.uniform("keep", length) < alpha[:, None]
    return torch.where(kept, clean, noise.integers("replacement", vocabulary, length))


def _pick(values: Tensor, ids: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # A mask fuses with its neighbours, where the gradient of a gather is a K-wide tensor of its own.
        return torch.where(torch.arange(values.shape[-1], device=ids.device) == ids[:, None], values, 0).sum(
            -1
        )
    return values.gather(-1, ids[:, None])[:, 0]


def nelbo(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor, slope: Tensor) -> Tensor:
    """The paper's Eq. 5 for each token, where `slope` is dα/dt.

    With c = Kα/(1 − α), l_j = log1p(c·p_j), Λ = log1p(c) and R = Σ l_j − K·l_z, it is α′/(Kα) times
        z = x:  K/(1 − α) · (1/(1 + c) − e^(−l_z)) + (R + (K − 1)Λ)/(1 + c)
        z ≠ x:  K/(1 − α) · (1 − e^(−l_z)) + R + c·(l_x − l_z) − (1 + c)Λ
    """
    K = logits.shape[-1]
    c = K * alpha / (1 - alpha)
    lifts = torch.log1p(c.to(logits.dtype)[:, None] * logits.softmax(-1))
    l_x, l_z, peak = _pick(lifts, clean).double(), _pick(lifts, noisy).double(), torch.log1p(c)
    rest = lifts.sum(-1).double() - K * l_z
    kept = K / (1 - alpha) * (1 / (1 + c) - torch.exp(-l_z)) + (rest + (K - 1) * peak) / (1 + c)
    moved = K / (1 - alpha) * -torch.expm1(-l_z) + rest + c * (l_x - l_z) - (1 + c) * peak
    return slope / (K * alpha) * torch.where(noisy == clean, kept, moved)


def reconstruction(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor) -> Tensor:
    """−log p(x | z) under the sampler's last step, which is Eq. 3 with α_s = 1."""
    c = logits.shape[-1] * alpha / (1 - alpha)
    log_p = logits.log_softmax(-1)
    evidence = torch.log1p(c * _pick(log_p, noisy).double().exp())
    return evidence - _pick(log_p, clean) - torch.log1p(c) * (noisy == clean)


def prior_divergence(alpha: Tensor, vocabulary: int) -> Tensor:
    """KL(q(z | x) ‖ uniform): what starting the sampler from pure noise costs a token."""
    other = (1 - alpha) / vocabulary
    own = alpha + other
    return own * torch.log(vocabulary * own) + (1 - own) * torch.log1p(-alpha)


def posterior_moves(
    p_noisy: Tensor, alpha_t: float, alpha_s: float, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """Eq. 3 as a mixture: the weights of a draw from p and of a uniform draw. Otherwise z stays."""
    normaliser = vocabulary * alpha_t * p_noisy + 1 - alpha_t
    return (alpha_s - alpha_t) / normaliser, (1 - alpha_t / alpha_s) * (1 - alpha_s) / normaliser


def most_movement(alpha_t: float, alpha_s: float) -> float:
    """The largest that the two weights can add up to, whatever the network says."""
    return (alpha_s - alpha_t) / (alpha_s * (1 - alpha_t))
