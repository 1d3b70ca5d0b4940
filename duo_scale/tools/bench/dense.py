"""The equations as the paper writes them: the benchmark's baseline, and the tests' oracle.

Each works in the type of its first argument, on [tokens, K].
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def one_hot(ids: Tensor, like: Tensor) -> Tensor:
    """Returns one-hot rows in the type of `like`. torch's own are 64-bit integers, which are slower."""
    return torch.zeros_like(like).scatter_(-1, ids[..., None], 1)


def nelbo(logits: Tensor, clean: Tensor, noisy: Tensor, alpha: Tensor, slope: Tensor) -> Tensor:
    """Returns each token's negative ELBO, by Eq. 5."""
    K = logits.shape[-1]
    a = alpha.to(logits.dtype)[:, None]
    x = K * a * one_hot(clean, logits) + (1 - a)
    x_theta = K * a * logits.softmax(-1) + (1 - a)
    x_i = x.gather(1, noisy[:, None])
    x_theta_i = x_theta.gather(1, noisy[:, None])
    # The term of j = i is log 1, so it may stay in the sum.
    total = (x / x_i * torch.log(x_theta_i * x / (x_theta * x_i))).sum(-1)
    return slope / (K * alpha) * (K / x_i[:, 0] - K / x_theta_i[:, 0] - total)


def posterior(p: Tensor, noisy: Tensor, alpha_t: Tensor | float, alpha_s: Tensor | float) -> Tensor:
    """Returns the posterior of Eq. 3, with the network's p in place of x."""
    K = p.shape[-1]
    ratio = alpha_t / alpha_s
    z = one_hot(noisy, p)
    both = z * p
    numerator = K * alpha_t * both + (ratio - alpha_t) * z + (alpha_s - alpha_t) * p
    denominator = K * alpha_t * both.sum(-1, keepdim=True) + 1 - alpha_t
    return (numerator + (1 - ratio) * (1 - alpha_s) / K) / denominator


def nucleus(p: Tensor, top_p: float) -> Tensor:
    """Cuts `p` down to the fewest likeliest tokens that hold `top_p` of it."""
    ordered, order = p.sort(dim=-1, descending=True, stable=True)
    ordered = ordered * (ordered.cumsum(-1) - ordered < top_p)
    return torch.empty_like(p).scatter_(-1, order, ordered / ordered.sum(-1, keepdim=True))


def kl(first: Tensor, second: Tensor) -> Tensor:
    """Returns KL(first ‖ second) for two sets of logits."""
    return F.kl_div(second.log_softmax(-1), first.log_softmax(-1), log_target=True, reduction="none").sum(-1)


def gaussian_latents(epsilon: Tensor, clean: Tensor, mu: Tensor) -> Tensor:
    """Returns w/σ = μ·onehot(x) + ε."""
    return epsilon.scatter_add(-1, clean[:, None], mu.to(epsilon.dtype)[:, None])
