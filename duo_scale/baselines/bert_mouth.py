"""BERT-Mouth (Wang and Cho, 2019): a masked language model, sampled by masking and redrawing positions.

A row's first and last token frame it, as [CLS] and [SEP] always did for BERT. They are never masked.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale import ext


def _ranks(noise: ext.Noise, length: int) -> Tensor:
    """Each position's turn in a random order of the text. The frame's turn never comes."""
    return F.pad(noise.uniform("order", length - 2).argsort(), (1, 1), value=length)


def _is_in(ranks: Tensor, turns: range) -> Tensor:
    return (ranks >= turns.start) & (ranks < turns.stop)


@dataclass(frozen=True)
class AnyOrder(ext.Bound):
    """The loss of filling a row in a random order. Every token that is still masked stands for the next."""

    mask: int

    @property
    def unscored(self) -> int:
        return self.mask

    def loss(self, model: ext.Network, batch: ext.Batch) -> tuple[Tensor, Tensor]:
        text = batch.tokens.shape[1] - 2
        count = (batch.time * text).ceil()
        noisy = batch.tokens.masked_fill(_ranks(batch.noise, text + 2) < count[:, None], self.mask)
        logits = model(noisy, 1 - count / (text + 2)).without(self.mask)
        scale = (noisy != batch.tokens) * (text / count)[:, None]
        return logits.row_losses(ext.cross_entropy, batch.tokens, scale, row_weights=batch.weights)


class Gibbs(ext.Sampler):
    """Goes round the row in a random order. With fewer calls than positions, each call takes several."""

    kind = "gibbs"

    def sample(self, model: ext.Network, batch: ext.SampleBatch) -> Iterator[Tensor]:
        mask, text, calls = batch.vocabulary.mask, batch.length - 2, self.calls(batch)
        tokens, ranks, turns = batch.masked(), _ranks(batch.noise, batch.length), max(calls, text)
        # With the turns on the host, it knows which tokens need logits and never waits for the device.
        host_ranks = _ranks(batch.on_host.noise, batch.length)
        for call in range(calls):
            first, end = call * turns // calls, (call + 1) * turns // calls
            due = range(first % text, first % text + end - first)
            is_due = _is_in(ranks, due)
            tokens = batch.impose(tokens.masked_fill(is_due, mask))
            logits = model(tokens, 1 - (tokens == mask).double().mean(1)).without(mask)
            manner = replace(batch, temperature=0) if batch.greedy_tail and call == calls - 1 else batch
            draws = batch.noise.uniform(f"{call}", batch.length)
            drawn = ext.draw_tokens(logits, draws, manner, _is_in(host_ranks, due))
            tokens = batch.impose(torch.where(is_due, drawn, tokens))
            yield tokens

    def cost(self, batch: ext.SampleBatch) -> ext.Cost:
        return ext.Cost(self.calls(batch), max(1, self.calls(batch) / batch.length))


@ext.register("bert-mouth")
class BertMouth(ext.Method):
    title, process, sampler = "BERT-Mouth", "absorbing", Gibbs

    def bound(self, protocol: str) -> ext.Bound:
        return AnyOrder(self.vocabulary.mask)

    def sampling_levels(self, steps: int) -> list[float]:
        return [step / steps for step in range(steps + 1)]
