"""Blocks, for any objective: each block becomes a row of its own, with its own time and noise.

The objective then sees nothing new, while one network call serves all the blocks of the real rows.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.diffusion.noise import Noise, splitmix
from duo_scale.methods.base import Batch
from duo_scale.models.block_layout import BlockLayout
from duo_scale.models.head import Logits
from duo_scale.models.layers import SoftTokens

# Multiples of this are spread evenly over (0, 1), however many there are.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def split_into_blocks(batch: Batch, layout: BlockLayout) -> Batch:
    """Returns the batch with a row for each block. The first block keeps its row's time and noise."""
    length = batch.tokens.shape[1]
    count = layout.count(length)
    padding = (0, count * layout.size - length)
    numbers = torch.arange(count, device=batch.tokens.device)
    keys = batch.noise.keys[:, None]
    on_host = batch.on_host
    return Batch(
        tokens=F.pad(batch.tokens, padding, value=layout.eos).view(-1, layout.size),
        time=((batch.time[:, None] + numbers.double() * _GOLDEN_RATIO) % 1).flatten(),
        noise=Noise(torch.where(numbers == 0, keys, splitmix(keys, numbers)).flatten()),
        weights=(batch.weights * (layout.size / length))[:, None].expand(-1, count).flatten(),
        step=batch.step,
        given=F.pad(_given(batch, layout), padding, value=True).view(-1, layout.size),
        on_host=None if on_host is None else lambda: split_into_blocks(on_host(), layout),
    )


def _given(batch: Batch, layout: BlockLayout) -> Tensor:
    """Marks the tokens that a sampler never draws: a prompt, and the blocks after its response's end."""
    positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    given = (positions < layout.shift).expand(batch.tokens.shape)
    if batch.given is None:
        return given
    is_end = batch.given[:, :1] & ~batch.given & (batch.tokens == layout.eos)
    ends_before = is_end.cumsum(1) - is_end.long()
    return given | batch.given | (ends_before[:, positions - positions % layout.size] > 0)


def row_means(block_means: Tensor, batch: Batch, layout: BlockLayout) -> Tensor:
    """Turns each block's mean loss a token into that of each of the batch's rows."""
    rows, length = batch.tokens.shape
    return block_means.view(rows, -1).sum(1) * (layout.size / length)


class BlockNetwork:
    """Stands in for a network while an objective works on the blocks of `clean` as if they were rows."""

    def __init__(self, network: Any, clean: Tensor) -> None:
        self._network = network
        self._clean = clean

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, tokens: Tensor | SoftTokens, alpha: Tensor) -> Logits:
        layout = self._network.block_layout
        rows, length = self._clean.shape
        token_alpha = alpha[:, None].expand(-1, layout.size).reshape(rows, -1)
        logits = layout.predict(self._network, self._clean, tokens, token_alpha[:, :length])
        hidden = F.pad(logits.hidden, (0, 0, 0, token_alpha.shape[1] - length))
        return replace(logits, hidden=hidden.reshape(len(alpha), layout.size, -1))
