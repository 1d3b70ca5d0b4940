"""The equations as the paper writes them, with K-wide tensors: oracles for the fast forms."""

import torch
import torch.nn.functional as F


def nelbo(logits, clean, noisy, alpha, slope):
    """Eq. 5."""
    K, a = logits.shape[-1], alpha[:, None]
    x = K * a * F.one_hot(clean, K) + 1 - a
    x_theta = K * a * logits.double().softmax(-1) + 1 - a
    x_i, x_theta_i = x.gather(1, noisy[:, None]), x_theta.gather(1, noisy[:, None])
    # The term of j = i is log 1, so it may stay in the sum.
    total = (x / x_i * torch.log(x_theta_i * x / (x_theta * x_i))).sum(-1)
    return slope / (K * alpha) * (K / x_i[:, 0] - K / x_theta_i[:, 0] - total)


def posterior(p, noisy, alpha_t, alpha_s):
    """Eq. 3, with the network's p in place of x."""
    K, ratio = p.shape[-1], alpha_t / alpha_s
    z = F.one_hot(noisy, K).double()
    numerator = K * alpha_t * z * p + (ratio - alpha_t) * z + (alpha_s - alpha_t) * p
    numerator = numerator + (1 - ratio) * (1 - alpha_s) / K
    return numerator / (K * alpha_t * (z * p).sum(-1, keepdim=True) + 1 - alpha_t)


def kl(first, second):
    return F.kl_div(second.log_softmax(-1), first.log_softmax(-1), log_target=True, reduction="none").sum(-1)


def gaussian_latents(clean, mu, epsilon):
    """w/σ."""
    return epsilon.scatter_add(1, clean[:, None], epsilon.new_full((len(clean), 1), mu))
