"""The reverse steps of uniform-state diffusion."""

from collections.abc import Iterator

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion import uniform
from duo_scale.diffusion.categorical import pick
from duo_scale.diffusion.noise import Noise
from duo_scale.models.dit import Denoiser
from duo_scale.models.head import Logits
from duo_scale.models.network import Cost
from duo_scale.sampling.base import AncestralSampler, SampleBatch
from duo_scale.sampling.draws import in_chunks, inverse_cdf, likeliest, probabilities, to_device


@register("ancestral")
class UniformSampler(AncestralSampler):
    """The paper's ancestral sampler, which starts from uniform noise."""

    def sample(self, model: Denoiser, batch: SampleBatch) -> Iterator[Tensor]:
        tokens = batch.impose(self.start(batch))
        for alpha_t, alpha_s, noise in self.walk(batch):
            logits = model(tokens, batch.alpha(alpha_t))
            if batch.greedy_tail and alpha_s == 1:
                tokens = self.greedy(logits, tokens, alpha_t, batch)
            else:
                tokens = self.step(logits, tokens, alpha_t, alpha_s, noise, batch)
            tokens = batch.impose(tokens)
            yield tokens

    def start(self, batch: SampleBatch) -> Tensor:
        return batch.noise.integers("start", batch.vocabulary.size, batch.length)

    def step(
        self, logits: Logits, tokens: Tensor, alpha_t: float, alpha_s: float, noise: Noise, batch: SampleBatch
    ) -> Tensor:
        """Draws exactly from the paper's Eq. 3 or, where σ > 0, from its mixture in a Ψ-sampler.

        One uniform number picks each token's move. The move depends on the network only if that number is a
        little above σ, so no other token needs logits.
        """
        vocabulary = logits.vocabulary
        length = tokens.shape[1]
        moves = noise.uniform("move", length).flatten() - self.sigma(alpha_t, alpha_s)
        needs_logits = (moves >= 0) & (moves < self._share_needing_logits(alpha_t, alpha_s))
        moves = to_device(moves, tokens.device)
        draws = to_device(noise.uniform("draw", length).flatten(), tokens.device)
        kappa = self._kappa(alpha_t, alpha_s)
        random_tokens = (draws * vocabulary).long()
        result = torch.where(moves < 0, random_tokens, tokens.flatten())
        for positions in in_chunks(logits, needs_logits):
            p = probabilities(logits.at(positions), batch)
            current = result[positions]
            move = moves[positions]
            from_p, from_uniform = uniform.posterior_moves(
                pick(p, current), alpha_t, alpha_s, vocabulary, kappa
            )
            unpredicted = torch.where(move < from_p + from_uniform, random_tokens[positions], current)
            result[positions] = torch.where(move < from_p, inverse_cdf(p, draws[positions]), unpredicted)
        return result.view(tokens.shape)

    def _kappa(self, alpha_t: float, alpha_s: float) -> float:
        """Returns κ, the weight of the ancestral step in a Ψ-sampler's mixture."""
        return 1.0 if alpha_s == 1 else 1 - self.sigma(alpha_t, alpha_s) / (1 - alpha_s)

    def _share_needing_logits(self, alpha_t: float, alpha_s: float) -> float:
        kappa = self._kappa(alpha_t, alpha_s)
        return kappa * uniform.most_movement(alpha_t, alpha_s) + (1 - kappa) * alpha_s

    def greedy(self, logits: Logits, tokens: Tensor, alpha_t: float, batch: SampleBatch) -> Tensor:
        """Takes the last step, with the likeliest tokens in place of a draw."""
        return likeliest(logits)

    def cost(self, batch: SampleBatch) -> Cost:
        return Cost(self.calls(batch), sum(self._share_needing_logits(*move) for move in self.moves(batch)))


@register("tweedie")
class UniformScoreSampler(UniformSampler):
    """SEDD's Tweedie steps: Eq. 3 with the p that the scores imply, and no weight below 0."""

    reads = "scores"

    @staticmethod
    def _implied_p(scores: Tensor, current: Tensor, alpha_t: float) -> Tensor:
        """Solves for p, as the scores are ratios of α·p_j + (1 − α)/K. It may go negative."""
        ratios = scores.scatter(-1, current[:, None], 0).softmax(-1, dtype=torch.float64)
        return ratios.sub_((1 - alpha_t) / scores.shape[-1]).div_(alpha_t)

    def _posterior_weights(
        self,
        scores: Tensor,
        current: Tensor,
        alpha_t: float,
        alpha_s: float,
        batch: SampleBatch | None = None,
    ) -> Tensor:
        """Returns each token's weights for z_s, which are not normalised."""
        p = self._implied_p(scores, current, alpha_t)
        vocabulary = scores.shape[-1]
        kept = alpha_t / alpha_s
        if batch and (batch.top_p, batch.temperature) != (1, 1):
            p = probabilities(p.clamp_(min=0).log_(), batch)
        weights = p.mul_(alpha_s).add_((1 - alpha_s) / vocabulary).clamp_(min=0)
        staying = pick(weights, current) * (1 + vocabulary * kept / (1 - kept))
        return weights.scatter_(-1, current[:, None], staying[:, None])

    def step(
        self, logits: Logits, tokens: Tensor, alpha_t: float, alpha_s: float, noise: Noise, batch: SampleBatch
    ) -> Tensor:
        current = tokens.flatten()
        draws = to_device(noise.uniform("draw", tokens.shape[1]).flatten(), tokens.device)
        chunks = []
        for positions in in_chunks(logits):
            weights = self._posterior_weights(
                logits.at(positions), current[positions], alpha_t, alpha_s, batch
            )
            chunks.append(inverse_cdf(weights, draws[positions]))
        return torch.cat(chunks).view(tokens.shape)

    def greedy(self, logits: Logits, tokens: Tensor, alpha_t: float, batch: SampleBatch) -> Tensor:
        """Takes the likeliest tokens of the posterior, as the scores say nothing of the current token."""
        current = tokens.flatten()
        chunks = [
            self._posterior_weights(logits.at(positions), current[positions], alpha_t, 1).argmax(-1)
            for positions in in_chunks(logits)
        ]
        return torch.cat(chunks).view(tokens.shape)

    def cost(self, batch: SampleBatch) -> Cost:
        return Cost(self.calls(batch), self.calls(batch))
