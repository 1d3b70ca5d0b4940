"""Sampling from left to right, with a key-value cache where the network has one."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.models.context import NetworkContext
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache
from duo_scale.models.network import Cost, Network
from duo_scale.sampling.base import SampleBatch, Sampler
from duo_scale.sampling.draws import drawn


def _read(model: Network, tokens: Tensor, caches: list[KVCache]) -> Logits:
    """Calls the network on those of the tokens that its caches do not hold yet."""
    if not caches:
        return model(tokens)
    new_tokens = tokens[:, caches[0].filled :]
    if "caches" in model.context_fields:
        return model(new_tokens, context=NetworkContext(caches=caches))
    return model(new_tokens, caches)


@register("left-to-right")
class LeftToRight(Sampler):
    """Draws one token a call, and ends early once every row has stopped."""

    processes = ("autoregressive",)

    def sample(self, model: Network, batch: SampleBatch) -> Iterator[Tensor]:
        draws = batch.noise.uniform("draw", batch.length)
        caches = model.new_caches(batch.length)
        tokens = batch.impose(torch.full_like(draws, batch.vocabulary.bos, dtype=torch.long))
        for position in range(batch.length - self.calls(batch), batch.length):
            logits = _read(model, tokens[:, :position], caches)
            last = replace(logits, hidden=logits.hidden[:, -1:])
            tokens[:, position] = drawn(last, draws[:, position], batch)
            tokens = batch.impose(tokens)
            yield tokens
            if batch.stop is not None and batch.has_stopped(tokens[:, : position + 1])[:, -1].all():
                return

    def calls(self, batch: SampleBatch) -> int:
        shortest_prompt = min(map(len, batch.given))
        return batch.length - max(1, shortest_prompt)

    def cost(self, batch: SampleBatch) -> Cost:
        """With a cache, each token passes through once."""
        return Cost(1, 1)
