"""OmniNet (Tay et al., 2021): every few blocks, one attends over the states of all the blocks before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from duo_scale.models.dit import DiTShape, Transformer
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache, TokenEmbedding


class OmniNetNetwork(Transformer):
    """A causal Transformer in which the last block of every `partition` is omnidirectional."""

    def __init__(self, shape: DiTShape, vocabulary: int, partition: int) -> None:
        super().__init__(shape, vocabulary, causal=True)
        self.embed = TokenEmbedding(vocabulary, shape.width)
        partition = min(partition, shape.blocks)
        # For each block, this is how many earlier blocks' states it takes. It is 0 for an ordinary block.
        self._depths = [0 if number % partition else partition - 1 for number in range(1, shape.blocks + 1)]

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(block_length) for block_length in self._block_lengths(length)]

    def forward(self, tokens: Tensor, caches: Sequence[KVCache] = ()) -> Logits:
        stream = self.embed(tokens)
        states: list[Tensor] = []
        for number, depth in enumerate(self._depths):
            cache = caches[number] if caches else None
            if depth:
                # In the order of position and then of depth, so that a causal mask hides all later tokens.
                grid = self.run_block(number, torch.stack(states[-depth:], 2).flatten(1, 2), cache=cache)
                stream = stream + grid.unflatten(1, (-1, depth)).amax(2)
            else:
                stream = self.run_block(number, stream, cache=cache)
                states.append(stream)
        return self.logits(stream)

    def flops(self, length: int) -> int:
        # Transformer counts all the blocks at one length, so the mean counts each block at its own.
        totals = [Transformer.flops(self, block_length) for block_length in self._block_lengths(length)]
        return sum(totals) // len(totals)

    def activation_bytes(self, length: int, number: int, device: str) -> int:
        mean_length = sum(self._block_lengths(length)) // len(self._depths)
        return super().activation_bytes(mean_length, number, device)

    def _block_lengths(self, length: int) -> list[int]:
        """Returns the length of each block's input, for a row of `length` tokens."""
        return [length * max(1, depth) for depth in self._depths]
