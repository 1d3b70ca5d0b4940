"""Ancestral sampling of Plaid's embeddings, and then one draw of the tokens."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.models.gaussian import GaussianDiT, Prediction, Space, signal_and_noise
from duo_scale.sampling.base import FREE, SampleBatch, Sampler
from duo_scale.sampling.draws import drawn, in_chunks, likeliest, probabilities


def _gamma(space: Space, t: float, rows: int) -> Tensor:
    share, _ = space.progress(space.ends.new_full((1,), t))
    return space.gamma(share).expand(rows)


def _latents(z: Tensor, t: float, space: Space) -> tuple[Tensor, Tensor]:
    """Returns z and each row's γ at time t, as the network asks for them."""
    return z, _gamma(space, t, len(z))


def _mean_embedding(prediction: Prediction, batch: SampleBatch) -> Tensor:
    """Returns the mean embedding under p. A given token is known, so it gets its own embedding."""
    table = prediction.space.table.double()
    chunks = [probabilities(prediction.at(positions), batch) @ table for positions in in_chunks(prediction)]
    means = torch.cat(chunks).view(prediction.evidence.shape)
    return torch.where(batch.fixed[..., None] == FREE, means, table[batch.fixed])


@register("gaussian-ancestral")
class GaussianSampler(Sampler):
    """Denoises the embeddings in even steps of t, and reads the tokens from them with one more call."""

    processes = ("gaussian",)

    def sample(self, model: GaussianDiT, batch: SampleBatch) -> Iterator[Tensor]:
        noise = batch.noise
        shape = (batch.length, model.embedding_width)
        steps = self.calls(batch) - 1
        # There are no tokens until the end.
        blank = batch.impose(batch.indices.new_full((len(batch.indices), 1), batch.vocabulary.mask))
        z = noise.normal("start", *shape)
        for step in range(steps, 0, -1):
            t = step / steps
            s = (step - 1) / steps
            prediction = model(functools.partial(_latents, z, t))
            gamma_t = _gamma(prediction.space, t, 1)
            gamma_s = _gamma(prediction.space, s, 1)
            alpha_t, _ = signal_and_noise(gamma_t)
            alpha_s, sigma_s = signal_and_noise(gamma_s)
            # q(z_s | z_t, x), where `gained` is the share of the precision at s that t lacks.
            gained = -torch.expm1(gamma_s - gamma_t)
            mean = _mean_embedding(prediction, batch)
            z = alpha_s * ((1 - gained) * z / alpha_t + gained * mean)
            z += sigma_s * gained.sqrt() * noise.normal(f"{step}", *shape)
            yield blank
        prediction = model(functools.partial(_latents, z, 0.0))
        if batch.greedy_tail:
            yield batch.impose(likeliest(prediction))
        else:
            yield batch.impose(drawn(prediction, noise.uniform("draw", batch.length), batch))
