"""A hybrid of masking and uniform noise: GIDD (von Rütte et al., 2025, arXiv 2503.04482), with γ = 1.

At time t a token is kept, masked or replaced at random, in the ratio 1 − t : t : B·√(t(1 − t)).
Time is given as an angle, with t = sin²(angle).
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from duo_scale import ext


@dataclass(frozen=True)
class HybridNoise:
    vocabulary: ext.Vocabulary
    uniform_share: float

    def chances(self, angle):
        """Returns the chances [rows, 1] that a token is kept, masked, or replaced by one particular token."""
        sin = angle.sin()[:, None]
        cos = angle.cos()[:, None]
        uniform = 2 * self.uniform_share / (1 - self.uniform_share) * sin * cos
        total = 1 + uniform
        return cos**2 / total, sin**2 / total, uniform / total / (self.vocabulary.size - 1)

    def corrupt(self, tokens, angle, noise):
        kept, masked, _ = self.chances(angle)
        mask = self.vocabulary.mask
        others = noise.integers("other", self.vocabulary.size - 1, tokens.shape[1])
        others = torch.where(others < mask, others, others + 1)
        move = noise.uniform("move", tokens.shape[1])
        return torch.where(move < kept, tokens, torch.where(move < kept + masked, mask, others))


def token_loss(logits, clean, noisy, mask, kept, masked, replaced, rate):
    """The paper's ELBO: the KL between the two marginals, plus their Itakura-Saito divergence at z."""
    ids = torch.arange(logits.shape[1], device=logits.device)
    from_noise = torch.where(ids == mask[:, None], masked[:, None], replaced[:, None])
    true = from_noise + kept[:, None] * (ids == clean[:, None])
    predicted = from_noise + kept[:, None] * logits.double().softmax(-1)
    divergence = (true * (true / predicted).log()).sum(-1)
    true_at_z = true.gather(1, noisy[:, None])[:, 0]
    ratio = true_at_z / predicted.gather(1, noisy[:, None])[:, 0]
    return rate / true_at_z * (divergence + ratio - ratio.log() - 1)


@dataclass(frozen=True)
class HybridBound(ext.Bound):
    """Time runs from clean text to all masks, so this is a true bound with no terms for its ends."""

    process: HybridNoise

    @property
    def unscored(self):
        return self.process.vocabulary.mask

    def loss(self, model, batch):
        mask = self.process.vocabulary.mask
        # Early corruptions are rare and weigh much. Drawing more early times keeps the variance finite.
        angle = batch.time**2 * math.pi / 2
        kept, masked, replaced = self.process.chances(angle)
        noisy = self.process.corrupt(batch.tokens, angle, batch.noise)
        # The forward process's rate of jumps to z, for each unit of `batch.time`.
        speed = 4 * math.pi * batch.time / (2 * angle).sin()
        rate = torch.where(noisy == mask, masked, replaced / 2) * speed[:, None]
        rate = torch.where(batch.tokens == mask, 0, rate)
        logits = model(noisy, (angle.cos() ** 2).clamp(min=0.001)).without(mask)
        arguments = batch.tokens, noisy, torch.full_like(noisy, mask), kept, masked, replaced, rate
        return logits.row_losses(token_loss, *arguments, row_weights=batch.weights)


class HybridSampler(ext.Sampler):
    """Ancestral steps. A token either stays, or is drawn afresh from the next level's marginal."""

    kind = "hybrid-ancestral"
    processes = ("hybrid",)
    uniform_share: float = 0.2

    def sample(self, model, batch):
        process = HybridNoise(batch.vocabulary, self.uniform_share)
        mask = batch.vocabulary.mask
        tokens = batch.impose(batch.indices.new_full((len(batch.indices), batch.length), mask))
        for step, (now, then) in enumerate(pairwise(batch.levels)):
            if then == 1 and batch.greedy_tail:
                batch = replace(batch, temperature=0)
            noise = batch.noise.branch(f"{step}")
            logits = model(tokens, batch.alpha(now)).without(mask)
            p = ext.token_probabilities(logits, tokens, batch)
            angles = tokens.new_tensor([now, then], dtype=torch.float64).sqrt().acos()
            kept, masked, replaced = (chance[:, None] for chance in process.chances(angles))
            marginals = kept * p + torch.where(tokens == mask, masked, replaced)
            stays = noise.uniform("stay", batch.length) < kept[0] / kept[1] * marginals[1] / marginals[0]
            guess = ext.draw_tokens(logits, noise.uniform("draw", batch.length), batch)
            tokens = batch.impose(torch.where(stays, tokens, process.corrupt(guess, angles[1:], noise)))
            yield tokens


@ext.register("gidd")
class Gidd(ext.Method):
    title = "GIDD"
    process = "hybrid"
    has_mask_token = True
    sampler = HybridSampler
    # The share of the tokens that are replaced at t = ½, where it is largest.
    uniform_share: float = ext.setting(0.2, gt=0, lt=1)

    def bound(self, protocol):
        return HybridBound(HybridNoise(self.vocabulary, self.uniform_share))

    def own_sampler(self):
        return HybridSampler(uniform_share=self.uniform_share)

    def sampling_levels(self, steps):
        return [step / steps for step in range(steps + 1)]
