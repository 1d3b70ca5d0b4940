"""How one network call denoises blocks of a row, each given the clean blocks before it (arXiv 2503.09573).

The call reads clean tokens and then noisy blocks, each token at its own position in the row. Clean tokens
attend causally among themselves, so they can be cached. A noisy token attends to the clean tokens before its
block, and to its own block.

A pretrained causal model predicts each token at the position before it. Its layout is *shifted*: every block
begins with a copy of the clean token before it, and no position attends to the one that it predicts. With
blocks of one token, that is the causal model itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache, SoftTokens

if TYPE_CHECKING:
    from duo_scale.models.network import Network

# The block that a clean token is counted in.
_CLEAN = -1


@dataclass(frozen=True)
class _Gathered:
    """Soft tokens that are picked from clean tokens followed by noisy ones."""

    clean: Tensor
    noisy: SoftTokens
    sources: Tensor

    def embed(self, table: Tensor) -> Tensor:
        noisy = self.noisy.embed(table).reshape(len(self.clean), -1, table.shape[1])
        return torch.cat([F.embedding(self.clean, table), noisy], 1)[:, self.sources]


@dataclass(frozen=True)
class BlockLayout:
    """Blocks of `size` tokens, counted from a row's first. The last may be shorter."""

    size: int
    is_shifted: bool
    # The token that ends a response.
    eos: int

    @property
    def context_fields(self) -> tuple[str, ...]:
        """The fields of a NetworkContext that `predict` gives the network."""
        fields = ("attention_mask", "positions", "caches")
        return fields if self.is_shifted else (*fields, "token_alpha")

    @property
    def shift(self) -> int:
        return 1 if self.is_shifted else 0

    def count(self, length: int) -> int:
        return math.ceil(length / self.size)

    def tokens_read(self, length: int) -> int:
        """Returns the length of the call that denoises all of a row's blocks."""
        return self._clean_end(length) + length + self.shift * (self.count(length) - 1)

    def _clean_end(self, end: int) -> int:
        """Returns how many clean tokens are needed by the blocks up to position `end`."""
        return max(0, (self.count(end) - 1) * self.size - self.shift)

    def predict(
        self,
        network: Network,
        clean: Tensor,
        noisy: Tensor | SoftTokens,
        alpha: Tensor,
        start: int = 0,
        caches: Sequence[KVCache] = (),
    ) -> Logits:
        """Returns the logits of noisy blocks that begin at position `start`.

        `alpha` is [rows, noisy tokens], and `clean` holds at least the tokens before the last block. Caches
        are left with all those clean tokens, and none of the noisy ones.
        """
        # That module needs Network, which has a layout.
        from duo_scale.models.context import NetworkContext

        end = start + alpha.shape[1]
        cached = caches[0].filled if caches else 0
        positions, block_starts = self._arrange(start, end, clean.device)
        mask = self._attention_mask(positions, block_starts, cached)
        positions = positions[cached:]
        block_starts = block_starts[cached:]
        is_noisy = (block_starts != _CLEAN) & (positions >= block_starts)
        sources = torch.where(is_noisy, clean.shape[1] + positions - start, positions)

        tokens: Any = _Gathered(clean, noisy, sources)  # type: ignore[arg-type]
        if isinstance(noisy, Tensor):
            tokens = torch.cat([clean, noisy.reshape(len(clean), -1)], 1)[:, sources]
        token_alpha = None if self.is_shifted else F.pad(alpha, (clean.shape[1], 0), value=1)[:, sources]
        context = NetworkContext(
            attention_mask=mask, positions=positions, caches=caches, token_alpha=token_alpha
        )
        logits = network(tokens, alpha[:, 0], context=context)
        for cache in caches:
            cache.truncate(self._clean_end(end))
        return replace(logits, hidden=logits.hidden[:, self._outputs(start, end, clean.device) - cached])

    def _arrange(self, start: int, end: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns each token's position in the row, and where its block starts, for cached tokens too."""
        starts = torch.arange(start, end, self.size, device=device)
        offsets = torch.arange(-self.shift, self.size, device=device)
        # Nothing comes before the first block, and the last may be short.
        first = self.shift if start == 0 else 0
        kept = slice(first, end - start + self.shift * len(starts))
        positions = (starts[:, None] + offsets).flatten()[kept]
        block_starts = starts[:, None].expand(-1, len(offsets)).flatten()[kept]
        clean = torch.arange(self._clean_end(end), device=device)
        return torch.cat([clean, positions]), torch.cat([torch.full_like(clean, _CLEAN), block_starts])

    def _attention_mask(self, positions: Tensor, block_starts: Tensor, cached: int) -> Tensor:
        own_position = positions[cached:, None]
        own_start = block_starts[cached:, None]
        is_clean_key = block_starts == _CLEAN
        in_own_block = block_starts == own_start
        if self.is_shifted:
            in_own_block &= positions != own_position + 1
        as_clean = is_clean_key & (positions <= own_position)
        as_noisy = in_own_block | (is_clean_key & (positions < own_start - self.shift))
        return torch.where(own_start == _CLEAN, as_clean, as_noisy)

    def _outputs(self, start: int, end: int, device: torch.device) -> Tensor:
        """Returns the place among `_arrange`'s tokens at which each noisy token is predicted."""
        places = torch.arange(end - start, device=device)
        places = places + self.shift * (places // self.size)
        if start == 0:
            # A shifted layout cannot predict a row's first token, which is always given.
            places = (places - self.shift).clamp(min=0)
        return self._clean_end(end) + places
