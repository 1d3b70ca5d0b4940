"""The entropy-bounded sampler, which spends network calls only where the model is unsure."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.diffusion.schedule import LEAST_ALPHA
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits
from duo_scale.sampling.base import FREE, SampleBatch, Sampler
from duo_scale.sampling.draws import in_chunks, inverse_cdf, probabilities, with_greedy_tail


@register("entropy-bounded")
class EntropyBounded(Sampler):
    """Each call draws all the open tokens, keeps the surest, and puts noise back on the rest.

    Tokens that are drawn together ignore each other. The error of that is at most the sum of their entropies
    less the largest, which is what `bound` limits. A token that is kept stays: the network's p leaves out a
    token's own value, so drawing it again would never settle.
    """

    processes = ("uniform", "absorbing")

    # In nats. With 0, each call keeps one token.
    bound: float = setting(0.1, ge=0)
    # As the tokens are kept, the temperature falls to this share of its value.
    cooling: float = setting(1.0, gt=0, le=1)

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        is_open = (batch.fixed == FREE).expand(len(batch.indices), -1)
        wanted = is_open.sum(1).clamp(min=1).double()
        tokens = batch.fixed
        calls = self.calls(batch)
        for call in range(calls):
            noise = batch.noise.branch(f"{call}")
            fresh = (
                batch.vocabulary.mask
                if batch.is_masked
                else noise.integers("start", model.vocabulary, batch.length)
            )
            tokens = torch.where(is_open, fresh, tokens)
            kept_share = 1 - is_open.sum(1) / wanted
            logits = model(tokens, kept_share.clamp(min=LEAST_ALPHA))
            if batch.is_masked:
                logits = logits.without(batch.vocabulary.mask)
            is_last = call == calls - 1
            draws = noise.uniform("draw", batch.length)
            drawn, entropy = self._draw(logits, is_open, kept_share, draws, with_greedy_tail(batch, is_last))
            is_kept = is_open if is_last else is_open & self._surest(entropy)
            tokens = torch.where(is_kept, drawn, tokens)
            is_open = is_open & ~is_kept
            yield tokens
            if not is_open.any():
                return

    def _draw(
        self, logits: Logits, is_open: Tensor, kept_share: Tensor, draws: Tensor, batch: SampleBatch
    ) -> tuple[Tensor, Tensor]:
        """Returns a draw at each open position, and its entropy, which is infinite elsewhere."""
        tokens = torch.zeros_like(draws, dtype=torch.long).flatten()
        entropy = torch.full_like(draws, math.inf).flatten()
        coolness = 1 + (self.cooling - 1) * kept_share
        for positions in in_chunks(logits, is_open):
            cooled = logits.at(positions) / coolness[positions // batch.length, None]
            p = probabilities(cooled, batch)
            # At temperature 0 every draw is certain, and it is the network's own doubt that matters.
            doubt = p if batch.temperature else probabilities(cooled, replace(batch, temperature=1))
            entropy[positions] = torch.special.entr(doubt).sum(-1)
            tokens[positions] = inverse_cdf(p, draws.flatten()[positions])
        return tokens.view(draws.shape), entropy.view(draws.shape)

    def _surest(self, entropy: Tensor) -> Tensor:
        """Marks the most tokens of a row whose entropies, less the largest, stay within the bound."""
        ordered, order = entropy.sort(dim=1, stable=True)
        before = torch.nn.functional.pad(ordered[:, :-1], (1, 0)).cumsum(1)
        return torch.zeros_like(order, dtype=torch.bool).scatter(1, order, before <= self.bound)

    def calls(self, batch: SampleBatch) -> int:
        """Returns the most calls that it takes. The last keeps whatever is still open."""
        return min(super().calls(batch), batch.length)
