"""Ancestral sampling of uniform-state diffusion, with logits only for the tokens that might move."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from duo_scale.config.recipe import Sampling
from duo_scale.diffusion import uniform
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import linear_alpha
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits

_LAST_TIME = 1e-5


def network_calls(steps: int) -> int:
    """The steps end just short of clean text, and one more call removes the rest of the noise."""
    return steps + 1


@torch.no_grad()
def sample(
    model: Denoiser,
    settings: Sampling,
    indices: Tensor,
    length: int,
    prefix: Tensor,
    after_call: Callable[[], None] = lambda: None,
) -> Tensor:
    """Samples number `indices`, as tokens [len(indices), length] that begin with `prefix`."""
    times = torch.linspace(1, _LAST_TIME, settings.steps + 1, dtype=torch.float64)
    levels = [*linear_alpha(times).tolist(), 1.0]
    noise = Noise.for_rows(indices, settings.seed, "sample")
    tokens = noise.integers("start", model.vocabulary, length)
    tokens[:, : len(prefix)] = prefix
    for step, (alpha_t, alpha_s) in enumerate(pairwise(levels)):
        logits = model(tokens, torch.full_like(indices, alpha_t, dtype=torch.float64))
        if settings.greedy_tail and step == settings.steps:
            tokens = _likeliest(logits)
        else:
            tokens = reverse_step(logits, tokens, alpha_t, alpha_s, noise.branch(f"{step}"), settings.top_p)
        tokens[:, : len(prefix)] = prefix
        after_call()
    return tokens


def reverse_step(
    logits: Logits, tokens: Tensor, alpha_t: float, alpha_s: float, noise: Noise, top_p: float = 1.0
) -> Tensor:
    """An exact draw from the paper's Eq. 3.

    One uniform number picks each token's move. Beyond `most_movement` the token stays whatever the network
    says, so it needs no logits. Draws are in float64: less precision quietly lowers the temperature.
    """
    vocabulary, length = logits.vocabulary, tokens.shape[1]
    moves, draws = noise.uniform("move", length).flatten(), noise.uniform("draw", length).flatten()
    result = tokens.flatten().clone()
    candidates = (moves < uniform.most_movement(alpha_t, alpha_s)).nonzero()[:, 0]
    # Half a chunk, as float64 takes twice the room.
    for positions in candidates.split(max(1, logits.tokens_per_chunk // 2)):
        p = nucleus(logits.at(positions).softmax(-1, dtype=torch.float64), top_p)
        current, move, draw = result[positions], moves[positions], draws[positions]
        p_current = p.gather(-1, current[:, None])[:, 0]
        from_p, from_uniform = uniform.posterior_moves(p_current, alpha_t, alpha_s, vocabulary)
        unpredicted = torch.where(move < from_p + from_uniform, (draw * vocabulary).long(), current)
        result[positions] = torch.where(move < from_p, _inverse_cdf(p, draw), unpredicted)
    return result.view(tokens.shape)


def nucleus(p: Tensor, top_p: float) -> Tensor:
    """`p` cut to the fewest likeliest tokens that hold `top_p` of it."""
    if top_p == 1:
        return p
    ordered, order = p.sort(dim=-1, descending=True, stable=True)
    ordered = ordered * (ordered.cumsum(-1) - ordered < top_p)
    return torch.empty_like(p).scatter_(-1, order, ordered / ordered.sum(-1, keepdim=True))


def _inverse_cdf(p: Tensor, draw: Tensor) -> Tensor:
    """Overwrites `p`."""
    cumulative = p.cumsum_(-1)
    return torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:])[:, 0]


def _likeliest(logits: Logits) -> Tensor:
    shape = logits.hidden.shape[:2]
    positions = torch.arange(shape.numel(), device=logits.hidden.device).split(logits.tokens_per_chunk)
    return torch.cat([logits.at(chunk).argmax(-1) for chunk in positions]).view(shape)
