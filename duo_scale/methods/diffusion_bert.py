"""DiffusionBERT (He et al., 2022): absorbing diffusion whose spindle schedule hides rare tokens first.

At time t, token v is hidden with chance h(v) = t·(1 − c·f(v)), where c = λ·sin(πt)/t and f is v's centred log
frequency. The network gives u, and Bayes' rule makes p(v | hidden) ∝ u(v)·h(v). So BERT's u needs no change.
A row's first and last token frame it, and are never hidden.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.schedule import even_levels
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.dit import Denoiser
from duo_scale.models.network import Cost
from duo_scale.sampling.base import SampleBatch, Sampler, Vocabulary
from duo_scale.sampling.draws import drawn, with_greedy_tail


def _log_frequency(vocabulary: Vocabulary) -> Tensor:
    """Returns f, which lies within ±1 and has a mean of 0 over the training text."""
    counts = torch.tensor(vocabulary.counts, dtype=torch.float64) + 1
    scaled = counts.log() / counts.log().max()
    return scaled - scaled @ counts / counts.sum()


def _frequency_weight(t: Tensor, spindle: float) -> Tensor:
    """Returns c, in a form that stays finite at t = 0."""
    return spindle * math.pi * torch.sinc(t)


def _step_divergence(
    logits: Tensor,
    f: Tensor,
    clean: Tensor,
    f_clean: Tensor,
    c_t: Tensor,
    c_s: Tensor,
    revealed: Tensor,
    still_hidden: Tensor,
) -> Tensor:
    """Returns the KL of a hidden token's step. `revealed` and `still_hidden` weigh its two outcomes."""
    f_mean = (logits.softmax(-1) * f).sum(-1)
    at_t = torch.log1p(-c_t * f_mean) - torch.log1p(-c_t * f_clean)
    at_s = torch.log1p(-c_s * f_mean) - torch.log1p(-c_s * f_clean)
    return cross_entropy(logits, clean, revealed) + revealed * at_t + still_hidden * (at_t - at_s)


@dataclass(frozen=True)
class SpindleSteps(Bound):
    """The sum of the steps' KLs, estimated from one step a row. No end is left out."""

    has_rare_losses = True

    method: "DiffusionBert"
    auxiliary: float = 0

    @property
    def unscored(self) -> int:
        return self.method.vocabulary.mask

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        levels = self.method.levels
        mask = self.method.vocabulary.mask
        f = self.method.log_frequency.to(batch.tokens.device)
        f_clean = f[batch.tokens]
        t = (batch.time[:, None] * levels).ceil() / levels
        s = t - 1 / levels
        c_t = _frequency_weight(t, self.method.spindle)
        c_s = _frequency_weight(s, self.method.spindle)
        h_t = t * (1 - c_t * f_clean)
        h_s = s * (1 - c_s * f_clean)

        is_hidden = (batch.noise.uniform("hide", batch.tokens.shape[1]) < h_t) & (batch.tokens != mask)
        is_hidden[:, 0] = False
        is_hidden[:, -1] = False
        logits = model(batch.tokens.masked_fill(is_hidden, mask), 1 - s[:, 0]).without(mask)
        revealed = is_hidden * (levels * (1 - h_s / h_t) + self.auxiliary)
        still_hidden = is_hidden * levels * h_s / h_t
        arguments = logits.constant(f.float()), batch.tokens, f_clean, c_t, c_s, revealed, still_hidden
        return logits.row_losses(_step_divergence, *arguments, row_weights=batch.weights)


def _step_odds(u: Tensor, h_t: Tensor, h_s: Tensor, mask: int) -> Tensor:
    """Returns the odds of each token after a hidden one's step. The mask's are those of staying hidden."""
    odds = u * (h_t - h_s)
    odds[:, mask] = u @ h_s
    return odds


class SpindleSampler(Sampler):
    """Ancestral sampling under the spindle schedule, which reveals frequent tokens first."""

    kind = "spindle"

    spindle: float = 0.0

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        mask = batch.vocabulary.mask
        tokens = batch.masked()
        f = _log_frequency(batch.vocabulary).to(tokens.device)
        for step, (level_t, level_s) in enumerate(pairwise(batch.levels)):
            times = 1 - f.new_tensor([[level_t], [level_s]])
            h_t, h_s = times * (1 - _frequency_weight(times, self.spindle) * f)
            logits = model(tokens, batch.alpha(level_s)).without(mask)
            is_hidden = tokens == mask
            step_batch = with_greedy_tail(batch, is_last_step=level_s == 1)
            odds = functools.partial(_step_odds, h_t=h_t, h_s=h_s, mask=mask)
            draws = batch.noise.uniform(f"{step}", batch.length)
            outcomes = drawn(logits, draws, step_batch, is_hidden, odds)
            tokens = batch.impose(torch.where(is_hidden, outcomes, tokens))
            yield tokens

    def cost(self, batch: SampleBatch) -> Cost:
        """On average half of the tokens are still hidden, and need their logits."""
        return Cost(self.calls(batch), (self.calls(batch) + 1) / 2)


@register("diffusion-bert")
class DiffusionBert(Method):
    """Absorbing diffusion in discrete time, with the spindle schedule."""

    title = "DiffusionBERT"
    process = "absorbing"
    sampler = SpindleSampler
    needs_counts = True

    levels: int = setting(2048, gt=0)
    # The weight of the cross-entropy that training adds to the bound.
    auxiliary: float = setting(0.01, ge=0)
    # λ. From 1/π on, a token's chance of being hidden could fall with time.
    spindle: float = setting(0.3, ge=0, le=0.318)

    @functools.cached_property
    def log_frequency(self) -> Tensor:
        return _log_frequency(self.vocabulary)

    def bound(self, protocol: str) -> Bound:
        return SpindleSteps(self)

    def loss(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        return SpindleSteps(self, self.auxiliary).loss(model, batch)

    def own_sampler(self) -> Sampler:
        return SpindleSampler(spindle=self.spindle)

    def sampling_levels(self, steps: int) -> list[float]:
        return even_levels(steps, self.levels)
