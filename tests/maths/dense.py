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


def cross_entropy(logits, clean):
    return F.cross_entropy(logits, clean, reduction="none")


def score_entropy(log_scores, rates, ratios):
    """Lou et al.'s Eq. 10: `rates` of the jumps into z, and q(j | x)/q(z | x)."""
    return (rates * (log_scores.exp() - ratios * log_scores + torch.xlogy(ratios, ratios) - ratios)).sum(-1)


def uniform_score_entropy(scores, clean, noisy, alpha, slope):
    K, a = scores.shape[-1], alpha[:, None]
    given_x = a * F.one_hot(clean, K) + (1 - a) / K
    rates = -slope[:, None] / (a * K) * (1 - F.one_hot(noisy, K))
    return score_entropy(scores, rates, given_x / given_x.gather(1, noisy[:, None]))


def absorbing_score_entropy(scores, clean, alpha, slope):
    """For masked tokens. The mask is not among `scores`."""
    K, odds = scores.shape[-1], (alpha / (1 - alpha))[:, None]
    return score_entropy(scores + (odds / K).log(), (-slope / alpha)[:, None], odds * F.one_hot(clean, K))


def step_divergence(logits, clean, noisy, alpha_t, alpha_s):
    """Austin et al.'s KL between the two posteriors."""
    levels = alpha_t[:, None], alpha_s[:, None]
    true = posterior(F.one_hot(clean, logits.shape[-1]).double(), noisy, *levels)
    return (torch.xlogy(true, true) - true * posterior(logits.softmax(-1), noisy, *levels).log()).sum(-1)
