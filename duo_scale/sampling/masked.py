"""The reverse steps of masked diffusion."""

from collections.abc import Iterator

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion import absorbing
from duo_scale.diffusion.noise import Noise
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits
from duo_scale.models.network import Cost
from duo_scale.sampling.base import FREE, AncestralSampler, SampleBatch
from duo_scale.sampling.draws import drawn, in_chunks, to_device, with_greedy_tail


def unmask(
    logits: Logits, tokens: Tensor, lifted: Tensor, noise: Noise, batch: SampleBatch | None = None
) -> Tensor:
    """Returns `tokens` with a draw from the logits where `lifted` is true. No other token needs logits."""
    draws = to_device(noise.uniform("draw", tokens.shape[1]), tokens.device)
    return torch.where(to_device(lifted, tokens.device), drawn(logits, draws, batch, lifted), tokens)


@register("masked-ancestral")
class MaskedSampler(AncestralSampler):
    """MDLM's sampler, which unmasks a random share of the masked tokens in each step."""

    processes = ("absorbing",)

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        mask = batch.vocabulary.mask
        tokens = batch.impose(batch.indices.new_full((len(batch.indices), batch.length), mask))
        is_free = (batch.on_host.fixed == FREE).expand(tokens.shape)
        # Where the masks are does not depend on the tokens that are drawn, so the host keeps track of it.
        masked = is_free
        for alpha_t, alpha_s, noise in self.walk(batch):
            logits = model(tokens, batch.alpha(alpha_t))
            step_batch = with_greedy_tail(batch, is_last_step=alpha_s == 1)
            tokens, masked = self.step(logits, tokens, masked, alpha_t, alpha_s, noise, step_batch)
            tokens = batch.impose(tokens)
            masked = masked & is_free
            yield tokens

    def _unmask_chance(
        self, logits: Logits, masked: Tensor, alpha_t: float, alpha_s: float
    ) -> Tensor | float:
        """Returns the chance of unmasking. It makes up for remasking, so that α_s of the tokens are clean."""
        return absorbing.unmasking(alpha_t, alpha_s) + self.sigma(alpha_t, alpha_s) * alpha_t / (1 - alpha_t)

    def step(
        self,
        logits: Logits,
        tokens: Tensor,
        masked: Tensor,
        alpha_t: float,
        alpha_s: float,
        noise: Noise,
        batch: SampleBatch,
    ) -> tuple[Tensor, Tensor]:
        """Returns the next `tokens` and `masked`. Like the noise, `masked` is on the host."""
        mask = batch.vocabulary.mask
        logits = logits.without(mask)
        chance = 1.0 if alpha_s == 1 else self._unmask_chance(logits, masked, alpha_t, alpha_s)
        moves = noise.uniform("move", tokens.shape[1])
        lifted = masked & (moves < chance)
        masked = torch.where(masked, ~lifted, moves < self.sigma(alpha_t, alpha_s))
        tokens = unmask(logits, tokens, lifted, noise, batch)
        return tokens.masked_fill(to_device(masked, tokens.device), mask), masked

    def cost(self, batch: SampleBatch) -> Cost:
        """A token meets the output layer only when it is unmasked."""
        remasked = sum(alpha_t * self.sigma(alpha_t, alpha_s) for alpha_t, alpha_s in self.moves(batch))
        return Cost(self.calls(batch), 1 + remasked)


@register("masked-tweedie")
class MaskedScoreSampler(MaskedSampler):
    """SEDD's Tweedie steps, in which the scores also decide how soon a token is unmasked."""

    reads = "scores"

    def _unmask_chance(self, logits: Logits, masked: Tensor, alpha_t: float, alpha_s: float) -> Tensor:
        """The scores say which tokens need a draw, so here the host must wait for the device."""
        mass = torch.zeros(masked.numel(), dtype=torch.float64, device=logits.hidden.device)
        for positions in in_chunks(logits, masked):
            mass[positions] = absorbing.log_mass(logits.at(positions).double()).exp()
        return absorbing.unmasking(alpha_t, alpha_s) * mass.view(masked.shape).cpu()

    def cost(self, batch: SampleBatch) -> Cost:
        """On average half of the tokens are still masked, and need their scores."""
        return Cost(self.calls(batch), (self.calls(batch) + 1) / 2)
