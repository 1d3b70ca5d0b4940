"""Sampling one block after another, with any sampler, and with the finished blocks in a key-value cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from duo_scale.diffusion.noise import derive_seed
from duo_scale.models.block_layout import BlockLayout
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache
from duo_scale.models.network import Cost
from duo_scale.sampling.base import FREE, SampleBatch, Sampler


class _BlockBatch(SampleBatch):
    def masked(self) -> Tensor:
        """A block has no BOS and EOS of its own."""
        return self.impose(self.indices.new_full((len(self.indices), self.length), self.vocabulary.mask))


@dataclass(frozen=True)
class _BlockDenoiser:
    """Stands in for a network, for a sampler that takes the block at `start` for a whole row."""

    network: Any
    clean: Tensor
    start: int
    caches: Sequence[KVCache]
    # A token that the block must not have.
    banned: int | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, tokens: Tensor, alpha: Tensor) -> Logits:
        token_alpha = alpha[:, None].expand(tokens.shape)
        layout = self.network.block_layout
        logits = layout.predict(self.network, self.clean, tokens, token_alpha, self.start, self.caches)
        return logits if self.banned is None else logits.without(self.banned)


class InBlocks(Sampler):
    """Takes each block through all the noise levels. A block's first call also caches the one before."""

    each_block: Sampler
    layout: BlockLayout

    def sample(self, model: Any, batch: SampleBatch) -> Iterator[Tensor]:
        caches = model.new_caches(batch.length + self.layout.shift)
        # BOS stands in for the tokens that are still to come.
        tokens = batch.impose(
            batch.indices.new_full((len(batch.indices), batch.length), batch.vocabulary.bos)
        )
        for start, block in self._blocks(batch):
            end = start + block.length
            # Every training row ends in EOS, which says nothing of a longer text.
            banned = batch.vocabulary.eos if start < (batch.row_length or 0) <= end else None
            denoiser = _BlockDenoiser(model, tokens[:, :start], start, caches, banned)
            for drawn in self.each_block.sample(denoiser, block):
                tokens = torch.cat([tokens[:, :start], block.impose(drawn), tokens[:, end:]], 1)
                yield tokens
            if batch.stop is not None and batch.has_stopped(tokens[:, :end])[:, -1].all():
                return

    def _blocks(self, batch: SampleBatch) -> Iterator[tuple[int, SampleBatch]]:
        """Yields the start of each block that has something to draw, and a batch for just that block."""
        given = batch.given
        if self.layout.is_shifted:
            given = tuple(text or (batch.vocabulary.bos,) for text in given)
        for start in range(0, batch.length, self.layout.size):
            length = min(self.layout.size, batch.length - start)
            parts = tuple(text[start : start + length] for text in given)
            if all(len(part) == length and FREE not in part for part in parts):
                continue
            seed = derive_seed(batch.seed, "block", start) if start else batch.seed
            block = replace(batch, length=length, given=parts, seed=seed, stop=None)
            yield start, _BlockBatch(**vars(block))

    def calls(self, batch: SampleBatch) -> int:
        return sum(self.each_block.calls(block) for _, block in self._blocks(batch))

    def cost(self, batch: SampleBatch) -> Cost:
        """Each token passes through the network in every call of its block, and once more to be cached."""
        layout = self.layout
        block = self.each_block.cost(replace(batch, length=layout.size))
        tokens = batch.length * (1 + block.body * (layout.size + layout.shift) / layout.size)
        return Cost(tokens / layout.tokens_read(batch.length), block.head)
