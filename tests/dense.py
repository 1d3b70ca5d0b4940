"""The equations as the paper writes them, with K-wide tensors: oracles for the fast forms."""

import torch
import torch.nn.functional as F

from duo_scale.tools.bench import dense
from duo_scale.tools.bench.dense import kl, posterior  # noqa: F401


def nelbo(logits, *arguments):
    return dense.nelbo(logits.double(), *arguments)


def gaussian_latents(clean, mu, epsilon):
    return dense.gaussian_latents(epsilon, clean, epsilon.new_full((len(clean),), mu))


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
