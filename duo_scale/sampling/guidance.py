"""Classifier-free guidance on prompts: z_s is drawn in proportion to q_prompt^γ · q_none^(1 − γ).

Each q is the ancestral sampler's step. The network reads both forms of every sample in one call, those with
their prompts in the first half of the rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from duo_scale.diffusion import absorbing
from duo_scale.diffusion.categorical import is_at
from duo_scale.models.dit import Denoiser
from duo_scale.models.network import Cost
from duo_scale.sampling.base import AncestralSampler, SampleBatch, Sampler
from duo_scale.sampling.draws import in_chunks, inverse_cdf, probabilities, to_device, with_greedy_tail


class WithAndWithoutPrompt(Sampler):
    """Gives a sampler each row twice, the second time with its prompt dropped as in training."""

    of_both: Sampler

    def sample(self, model: Any, batch: SampleBatch) -> Iterator[Tensor]:
        rows = len(batch.indices)
        prompts = batch.given * rows if len(batch.given) == 1 else batch.given
        dropped = tuple((*prompt[:1], *[batch.vocabulary.eos] * len(prompt[1:])) for prompt in prompts)
        both = replace(batch, indices=batch.indices.repeat(2), given=prompts + dropped)
        for tokens in self.of_both.sample(model, both):
            yield tokens[:rows]

    def calls(self, batch: SampleBatch) -> int:
        return self.of_both.calls(batch)

    def cost(self, batch: SampleBatch) -> Cost:
        body, head = self.of_both.cost(batch)
        return Cost(2 * body, 2 * head)


class GuidedSteps(AncestralSampler):
    """Draws the same tokens in both halves of the rows. Every token needs its logits in every step."""

    guidance: float

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        mask = batch.vocabulary.mask
        noise_tokens = batch.noise.integers("start", batch.vocabulary.size, batch.length)
        tokens = batch.impose(torch.full_like(noise_tokens, mask) if batch.is_masked else noise_tokens)
        half = tokens.numel() // 2
        in_first_half = torch.arange(tokens.numel()) < half
        for alpha_t, alpha_s, noise in self.walk(batch):
            logits = model(tokens, batch.alpha(alpha_t))
            if batch.is_masked:
                logits = logits.without(mask)
            draws = to_device(noise.uniform("draw", batch.length).flatten(), tokens.device)
            step_batch = with_greedy_tail(batch, is_last_step=alpha_s == 1)
            drawn = tokens.flatten()[:half].clone()
            for positions in in_chunks(logits, in_first_half):
                prompted, unprompted = self._log_p(
                    logits.at(positions), logits.at(positions + half), step_batch
                )
                odds = self._log_odds(prompted, unprompted, drawn[positions], alpha_t, alpha_s, batch)
                drawn[positions] = inverse_cdf(odds.softmax(-1), draws[positions])
            tokens = batch.impose(drawn.view(-1, batch.length).repeat(2, 1))
            yield tokens

    def _mix(self, prompted: Tensor, unprompted: Tensor) -> Tensor:
        """Mixes two logarithms. Where one is −∞, so is the other, and so is the result."""
        mixed = self.guidance * prompted + (1 - self.guidance) * unprompted
        return mixed.masked_fill(prompted.isneginf(), -math.inf)

    def _log_p(self, prompted: Tensor, unprompted: Tensor, batch: SampleBatch) -> list[Tensor]:
        """Returns both predictions at the temperature, cut to the nucleus of the guided prediction."""
        pair = [logits.double() for logits in (prompted, unprompted)]
        is_cut = probabilities(self._mix(*pair), batch) == 0
        temperature = batch.temperature or 1
        return [(logits / temperature).masked_fill(is_cut, -math.inf).log_softmax(-1) for logits in pair]

    def _log_odds(
        self,
        prompted: Tensor,
        unprompted: Tensor,
        z_t: Tensor,
        alpha_t: float,
        alpha_s: float,
        batch: SampleBatch,
    ) -> Tensor:
        """Returns the logits of z_s, given both log p [tokens, K]."""
        if batch.is_masked:
            mask = batch.vocabulary.mask
            unmasking = prompted.new_tensor(absorbing.unmasking(alpha_t, alpha_s))
            odds = self._mix(prompted, unprompted) + unmasking.log()
            odds[:, mask] = (1 - unmasking).log()
            return torch.where(z_t[:, None] == mask, odds, is_at(odds, z_t).double().log())
        # Eq. 3 is (α_s·p_j + (1 − α_s)/K)·q(z_t | z_s = j). Only the first factor depends on the prompt.
        vocabulary = prompted.shape[-1]
        floor = prompted.new_tensor((1 - alpha_s) / (alpha_s * vocabulary)).log()
        odds = self._mix(torch.logaddexp(prompted, floor), torch.logaddexp(unprompted, floor))
        return odds + is_at(odds, z_t).double() * math.log1p(vocabulary * alpha_t / (alpha_s - alpha_t))
