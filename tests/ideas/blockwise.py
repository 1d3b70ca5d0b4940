"""Sampling a masked model one block after another, with the finished blocks in a key-value cache."""

import math
from dataclasses import replace
from itertools import pairwise

import torch

from duo_scale import ext


@ext.register("blockwise")
class Blockwise(ext.Sampler):
    """Each block passes through all the noise levels, and sees only itself and the blocks before it."""

    processes = ("absorbing",)
    needs_context = ("caches",)
    block: int = ext.setting(16, gt=0)

    def sample(self, model, batch):
        mask = batch.vocabulary.mask
        tokens = batch.masked()
        context = ext.NetworkContext(caches=model.new_caches(batch.length))
        for start in range(0, batch.length, self.block):
            block = tokens[:, start : start + self.block]
            for step, (now, then) in enumerate(pairwise(batch.levels)):
                logits = model(block, batch.alpha(now), context=context).without(mask)
                for cache in context.caches:
                    cache.truncate(start)
                noise = batch.noise.branch(f"{start}/{step}")
                drawing = replace(batch, temperature=0) if then == 1 and batch.greedy_tail else batch
                guess = ext.draw_tokens(logits, noise.uniform("draw", block.shape[1]), drawing)
                is_due = noise.uniform("move", block.shape[1]) < (then - now) / (1 - now)
                block.copy_(torch.where((block == mask) & is_due, guess, block))
                yield tokens.clone()
            # This call leaves the finished block in the caches.
            model(block, batch.alpha(1), context=context)
            yield tokens.clone()

    def calls(self, batch):
        return math.ceil(batch.length / self.block) * len(batch.levels)

    def cost(self, batch):
        """A call reads one block, so each token passes through the network once for each level."""
        return ext.Cost(len(batch.levels), len(batch.levels) - 1)
