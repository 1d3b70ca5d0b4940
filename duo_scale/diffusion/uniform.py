"""Uniform-state diffusion: q(z | x) = α·onehot(x) + (1 − α)/K.

Losses take logits [tokens, K] and one value a token for everything else. Sums over K run in the logits'
type. The terms they are combined with nearly cancel, so that part runs in float64.
"""

import torch
from torch import Tensor

from duo_scale.diffusion.absorbing import Alpha
from duo_scale.diffusion.categorical import is_at, pick
from duo_scale.diffusion.noise import Noise
from duo_scale.runtime.fusion import fused_as


def corrupt(clean: Tensor, alpha: Tensor, vocabulary: int, noise: Noise) -> Tensor:
    """Draws z from q(z | x), for tokens [rows, length] and one α a row."""
    length = clean.shape[1]
    kept = noise.uniform("keep", length) < alpha[:, None]
    return torch.where(kept, clean, noise.integers("replacement", vocabulary, length))


@fused_as("duo_scale.diffusion.kernels:nelbo")
def nelbo(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor, slope: Tensor) -> Tensor:
    """Returns the paper's Eq. 5 for each token, where `slope` is dα/dt.

    With c = Kα/(1 − α), l_j = log1p(c·p_j), Λ = log1p(c) and R = Σ l_j − K·l_z, it is α′/(Kα) times
        z = x:  K/(1 − α) · (1/(1 + c) − e^(−l_z)) + (R + (K − 1)Λ)/(1 + c)
        z ≠ x:  K/(1 − α) · (1 − e^(−l_z)) + R + c·(l_x − l_z) − (1 + c)Λ
    """
    K = logits.shape[-1]
    c = K * alpha / (1 - alpha)
    lifts = torch.log1p(c.to(logits.dtype)[:, None] * logits.softmax(-1))
    l_x = pick(lifts, clean).double()
    l_z = pick(lifts, noisy).double()
    peak = torch.log1p(c)
    rest = lifts.sum(-1).double() - K * l_z
    kept = K / (1 - alpha) * (1 / (1 + c) - torch.exp(-l_z)) + (rest + (K - 1) * peak) / (1 + c)
    moved = K / (1 - alpha) * -torch.expm1(-l_z) + rest + c * (l_x - l_z) - (1 + c) * peak
    return slope / (K * alpha) * torch.where(noisy == clean, kept, moved)


def reconstruction(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor) -> Tensor:
    """Returns −log p(x | z) under the sampler's last step, which is Eq. 3 with α_s = 1."""
    c = logits.shape[-1] * alpha / (1 - alpha)
    log_p = logits.log_softmax(-1)
    evidence = torch.log1p(c * pick(log_p, noisy).double().exp())
    return evidence - pick(log_p, clean) - torch.log1p(c) * (noisy == clean)


@fused_as("duo_scale.diffusion.kernels:posterior_cross_entropy")
def posterior_cross_entropy(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor) -> Tensor:
    """Returns a loss with Eq. 5's optimum, and with no rare, large terms.

    Raising z's logit by log1p(c) turns p into a posterior of x given all of z, and this is its cross-entropy.
    The weight gives each corrupted token about the same say at any α, up to a limit.
    """
    return reconstruction(logits, clean, noisy, alpha) / (1 - alpha).clamp(min=0.1)


def score_entropy(scores: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor, slope: Tensor) -> Tensor:
    """Returns SEDD's loss, where `scores` holds log s_j, the network's guess at r_j = q(j | x)/q(z | x).

    It is −α′/(Kα)·Σ_{j≠z} r_j·h(log s_j − log r_j), with h(d) = e^d − 1 − d. All r_j but r_x are equal.
    """
    K = scores.shape[-1]
    kept = noisy == clean
    peak = torch.log1p(K * alpha / (1 - alpha))
    log_ratio = -peak * kept
    is_z_or_x = is_at(scores, noisy) | is_at(scores, clean)
    gaps = torch.where(is_z_or_x, 0, scores - log_ratio.to(scores.dtype)[:, None])
    own_gap = torch.where(kept, 0, pick(scores, clean) - peak)
    others = log_ratio.exp() * (gaps.expm1() - gaps).sum(-1)
    return -slope / (K * alpha) * (others + peak.exp() * (own_gap.expm1() - own_gap))


def score_reconstruction(scores: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor) -> Tensor:
    """Returns −log p(x | z) for p ∝ q(z | x)·s_x, as the sampler's last step can give x no probability."""
    return reconstruction(torch.where(is_at(scores, noisy), 0, scores), clean, noisy, alpha)


def step_divergence(
    logits: Tensor, clean: Tensor, noisy: Tensor, alpha_t: Tensor, alpha_s: Tensor, auxiliary: Tensor
) -> Tensor:
    """Returns D3PM's KL(q(z_s | z, x) ‖ p(z_s | z)), plus `auxiliary` times the cross-entropy.

    Both are Eq. 3: w_j·(α_s·v_j + g)/(α_t·v_z + (1 − α_t)/K), for v = onehot(x) and v = p, where
    g = (1 − α_s)/K and w_j = q(z | z_s = j) = f + ρ·[j = z], with ρ = α_t/α_s and f = (1 − ρ)/K.
    """
    K = logits.shape[-1]
    kept = (noisy == clean).double()
    rho = alpha_t / alpha_s
    # At α_s = 1 the logarithms of g are multiplied by g, and must only be finite.
    f = (1 - rho) / K
    g = ((1 - alpha_s) / K).clamp(min=1e-30)
    log_p = logits - logits.logsumexp(-1, keepdim=True)
    log_p_x = pick(log_p, clean).double()
    p_z = pick(log_p, noisy).double().exp()
    # Each is log of the model's α_s·v_j + g over the data's; the first is summed over all j.
    odds = (alpha_s / g).to(logits.dtype)[:, None]
    at_all = torch.log1p(odds * log_p.exp()).sum(-1).double() - torch.log1p(alpha_s / g)
    at_x = torch.logaddexp(alpha_s.log() + log_p_x, g.log()) - torch.log(alpha_s + g)
    at_z = torch.where(noisy == clean, at_x, torch.log1p(alpha_s * p_z / g))
    evidence = alpha_t * kept + (1 - alpha_t) / K
    guessed = alpha_t * p_z + (1 - alpha_t) / K
    expected = (f * g * at_all + f * alpha_s * at_x + rho * (alpha_s * kept + g) * at_z) / evidence
    return torch.log(guessed / evidence) - expected - auxiliary * log_p_x


def prior_divergence(alpha: Tensor, vocabulary: int) -> Tensor:
    """Returns KL(q(z | x) ‖ uniform), which is what starting the sampler from pure noise costs a token."""
    other = (1 - alpha) / vocabulary
    own = alpha + other
    return own * torch.log(vocabulary * own) + (1 - own) * torch.log1p(-alpha)


def posterior_moves(
    p_noisy: Tensor, alpha_t: Alpha, alpha_s: Alpha, vocabulary: int, kappa: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Returns Eq. 3 as a mixture: the weights of a draw from p and of a uniform draw. Otherwise z stays.

    With κ < 1 it is a Ψ-sampler's, less its uniform draw of weight (1 − κ)(1 − α_s), which needs no p.
    """
    normaliser = vocabulary * alpha_t * p_noisy + 1 - alpha_t
    from_p = kappa * (alpha_s - alpha_t) + (1 - kappa) * alpha_s * (1 - alpha_t)
    return from_p / normaliser, kappa * (1 - alpha_t / alpha_s) * (1 - alpha_s) / normaliser


def most_movement(alpha_t: Alpha, alpha_s: Alpha) -> Alpha:
    """Returns the most that the weights of `posterior_moves` can add up to, whatever the network says."""
    return (alpha_s - alpha_t) / (alpha_s * (1 - alpha_t))
