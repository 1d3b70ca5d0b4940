"""Turning logits into tokens. Draws are in float64: less precision quietly lowers the temperature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from duo_scale.models.head import Logits


def in_chunks(logits: Logits, wanted: Tensor | None = None) -> Sequence[Tensor]:
    """The positions where `wanted` [rows, length] is true, or all of them, a few at a time."""
    if wanted is None:
        positions = torch.arange(logits.hidden.shape[:2].numel(), device=logits.hidden.device)
    else:
        positions = wanted.flatten().nonzero()[:, 0]
    # Half a chunk, as float64 takes twice the room.
    return positions.split(max(1, logits.tokens_per_chunk // 2))


def probabilities(logits: Tensor, top_p: float) -> Tensor:
    return nucleus(logits.softmax(-1, dtype=torch.float64), top_p)


def nucleus(p: Tensor, top_p: float) -> Tensor:
    """`p` cut to the fewest likeliest tokens that hold `top_p` of it."""
    if top_p == 1:
        return p
    ordered, order = p.sort(dim=-1, descending=True, stable=True)
    ordered = ordered * (ordered.cumsum(-1) - ordered < top_p)
    return torch.empty_like(p).scatter_(-1, order, ordered / ordered.sum(-1, keepdim=True))


def inverse_cdf(p: Tensor, draw: Tensor) -> Tensor:
    """Overwrites `p`, which need not add up to 1."""
    cumulative = p.cumsum_(-1)
    return torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:])[:, 0]


def drawn(logits: Logits, draws: Tensor, top_p: float) -> Tensor:
    """A token at every position, from one uniform number each."""
    parts = [
        inverse_cdf(probabilities(logits.at(at), top_p), draws.flatten()[at]) for at in in_chunks(logits)
    ]
    return torch.cat(parts).view(draws.shape)


def likeliest(logits: Logits) -> Tensor:
    return torch.cat([logits.at(chunk).argmax(-1) for chunk in in_chunks(logits)]).view(
        logits.hidden.shape[:2]
    )
