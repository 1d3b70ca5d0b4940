"""BERT-Mouth (Wang and Cho, 2019): a masked language model, sampled by masking and redrawing positions.

A row's first and last token frame it, as [CLS] and [SEP] always did for BERT. They are never masked.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.noise import Noise
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.dit import Denoiser
from duo_scale.models.network import Cost
from duo_scale.sampling.base import SampleBatch, Sampler
from duo_scale.sampling.draws import drawn, with_greedy_tail


def _ranks(noise: Noise, length: int) -> Tensor:
    """Returns each position's rank in a random order. The first and last get one that is never reached."""
    return F.pad(noise.uniform("order", length - 2).argsort(), (1, 1), value=length)


def _is_in(ranks: Tensor, wanted: range) -> Tensor:
    return (ranks >= wanted.start) & (ranks < wanted.stop)


@dataclass(frozen=True)
class AnyOrderBound(Bound):
    """The loss of filling a row in a random order, averaged over the masked tokens that could come next."""

    mask: int

    @property
    def unscored(self) -> int:
        return self.mask

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        length = batch.tokens.shape[1]
        text_length = length - 2
        masked_count = (batch.time * text_length).ceil()
        noisy = batch.tokens.masked_fill(_ranks(batch.noise, length) < masked_count[:, None], self.mask)
        logits = model(noisy, 1 - masked_count / length).without(self.mask)
        scale = (noisy != batch.tokens) * (text_length / masked_count)[:, None]
        return logits.row_losses(cross_entropy, batch.tokens, scale, row_weights=batch.weights)


class GibbsSampler(Sampler):
    """Goes round the row in a random order. With fewer calls than positions, each call takes several."""

    kind = "gibbs"

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        mask = batch.vocabulary.mask
        text_length = batch.length - 2
        calls = self.calls(batch)
        updates = max(calls, text_length)
        tokens = batch.masked()
        ranks = _ranks(batch.noise, batch.length)
        # With the ranks on the host, it knows which tokens need logits and never waits for the device.
        host_ranks = _ranks(batch.on_host.noise, batch.length)
        for call in range(calls):
            done = call * updates // calls
            count = (call + 1) * updates // calls - done
            due = range(done % text_length, done % text_length + count)
            is_due = _is_in(ranks, due)
            tokens = batch.impose(tokens.masked_fill(is_due, mask))
            logits = model(tokens, 1 - (tokens == mask).double().mean(1)).without(mask)
            step_batch = with_greedy_tail(batch, is_last_step=call == calls - 1)
            draws = batch.noise.uniform(f"{call}", batch.length)
            redrawn = drawn(logits, draws, step_batch, _is_in(host_ranks, due))
            tokens = batch.impose(torch.where(is_due, redrawn, tokens))
            yield tokens

    def cost(self, batch: SampleBatch) -> Cost:
        return Cost(self.calls(batch), max(1, self.calls(batch) / batch.length))


@register("bert-mouth")
class BertMouth(Method):
    """A masked language model, scored in a random order and sampled by Gibbs steps."""

    title = "BERT-Mouth"
    process = "absorbing"
    sampler = GibbsSampler

    def bound(self, protocol: str) -> Bound:
        return AnyOrderBound(self.vocabulary.mask)

    def sampling_levels(self, steps: int) -> list[float]:
        return [step / steps for step in range(steps + 1)]
