"""Turning logits into tokens. Draws are in float64: less precision quietly lowers the temperature."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from duo_scale.diffusion.categorical import pick
from duo_scale.models.head import Logits
from duo_scale.sampling.base import SampleBatch
from duo_scale.sampling.nucleus import cut_to_nucleus


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copies `values` to `device`. From pinned memory, the copy does not wait for the GPU's earlier work."""
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=device.type == "cuda")


def in_chunks(logits: Logits, wanted: Tensor | None = None) -> Sequence[Tensor]:
    """Returns the positions where `wanted` [rows, length] is true, or all of them, in chunks.

    Their number decides what is launched next, so the host waits for the device unless `wanted` is its own.
    """
    device = logits.hidden.device
    if wanted is None:
        positions = torch.arange(logits.hidden.shape[:2].numel(), device=device)
    else:
        positions = to_device(wanted.flatten().nonzero()[:, 0], device)
    # Half a chunk, as float64 takes twice the room.
    return positions.split(max(1, logits.tokens_per_chunk // 2))


def with_greedy_tail(batch: SampleBatch, is_last_step: bool) -> SampleBatch:
    """Returns the batch to draw a step with. A greedy tail gives the last step the temperature 0."""
    return replace(batch, temperature=0) if batch.greedy_tail and is_last_step else batch


def probabilities(logits: Tensor, batch: SampleBatch | None = None) -> Tensor:
    """Returns the network's p, at the batch's temperature and then cut to its nucleus."""
    temperature = batch.temperature if batch else 1
    top_p = batch.top_p if batch else 1
    if temperature == 0:
        return torch.zeros_like(logits, dtype=torch.float64).scatter_(-1, logits.argmax(-1, keepdim=True), 1)
    if temperature == 1:
        p = logits.softmax(-1, dtype=torch.float64)
    else:
        p = (logits.double() - logits.amax(-1, keepdim=True)).div_(temperature).softmax(-1)
    return p if top_p == 1 else cut_to_nucleus(p, logits, top_p)


def inverse_cdf(p: Tensor, draw: Tensor) -> Tensor:
    """Returns the token that each uniform `draw` picks. It overwrites `p`, which need not add up to 1."""
    cumulative = p.cumsum_(-1)
    return torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:])[:, 0]


def drawn(
    logits: Logits,
    draws: Tensor,
    batch: SampleBatch | None,
    where: Tensor | None = None,
    odds: Callable[[Tensor], Tensor] = lambda p: p,
) -> Tensor:
    """Draws a token at every position from one uniform number, with the batch's temperature and nucleus.

    Outside `where` nothing is computed, and the token is 0. `odds` may turn p [n, K] into other odds.
    With `where` on the CPU, the draw does not wait for a GPU.
    """
    tokens = torch.zeros(draws.numel(), dtype=torch.long, device=draws.device)
    for positions in in_chunks(logits, where):
        p = probabilities(logits.at(positions), batch)
        tokens[positions] = inverse_cdf(odds(p), draws.flatten()[positions])
    return tokens.view(draws.shape)


def token_probabilities(logits: Logits, tokens: Tensor, batch: SampleBatch | None) -> Tensor:
    """Returns the chance that `drawn` picks each of `tokens` [rows, length] at its position."""
    chunks = [
        pick(probabilities(logits.at(positions), batch), tokens.flatten()[positions])
        for positions in in_chunks(logits)
    ]
    return torch.cat(chunks).view(tokens.shape)


def likeliest(logits: Logits) -> Tensor:
    """Returns the likeliest token at every position."""
    chunks = [logits.at(positions).argmax(-1) for positions in in_chunks(logits)]
    return torch.cat(chunks).view(logits.hidden.shape[:2])
