"""Plaid's bound: a prior term, −log p(x | z_0), and ½·γ′·e^(−γ)·‖e(x) − ê‖² over t. No end is left out."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from duo_scale.config.components import register, setting
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.gaussian import GaussianDiT, Prediction, Space, signal_and_noise
from duo_scale.models.network import Cost, Network
from duo_scale.sampling.gaussian import GaussianSampler

# The share of rows that are spent on the reconstruction term.
_RECONSTRUCTION_SHARE = 1 / 8


def errors(prediction: Prediction, clean: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's mean −log p(x) and ‖e(x) − ê‖², where ê is the mean embedding under p.

    The embeddings need a gradient too, so each chunk's logits are made again in the backward pass.
    """
    table = prediction.space.table
    size = prediction.tokens_per_chunk

    def chunk_errors(start: int, tokens: Tensor) -> Tensor:
        logits = prediction.at(slice(start, start + size))
        distances = (F.embedding(tokens, table) - logits.softmax(-1) @ table).square().sum(-1)
        return torch.stack([cross_entropy(logits, tokens, torch.ones_like(distances)), distances])

    chunks = [
        checkpoint(chunk_errors, number * size, tokens, use_reentrant=False, preserve_rng_state=False)
        for number, tokens in enumerate(clean.flatten().split(size))
    ]
    nll, distance = torch.cat(chunks, -1).double().view(2, *clean.shape).mean(-1)
    return nll, distance


class GaussianBound(Bound):
    """Plaid's bound. Some rows estimate its reconstruction term, and the others its integral over t."""

    def loss(self, model: GaussianDiT, batch: Batch) -> tuple[Tensor, Tensor]:
        t = ((batch.time - _RECONSTRUCTION_SHARE) / (1 - _RECONSTRUCTION_SHARE)).clamp(min=0)
        # The schedule exists only while the network runs, so `latents` leaves its share and slope here.
        progress: list[Tensor] = []

        def latents(space: Space) -> tuple[Tensor, Tensor]:
            progress.extend(space.progress(t))
            gamma = space.gamma(progress[0])
            embedded = F.embedding(batch.tokens, space.table)
            alpha, sigma = signal_and_noise(gamma)
            return alpha * embedded + sigma * batch.noise.normal("latents", *embedded.shape[1:]), gamma

        prediction = model(latents)
        space = prediction.space
        share, slope = progress
        nll, distance = errors(prediction, batch.tokens)
        diffusion = slope * (space.ends[1] - space.ends[0]) * torch.exp(-space.gamma(share)) * distance / 2
        if share.requires_grad:
            # The bound depends only on the schedule's ends. Its shape follows the gradient of the loss's
            # square instead, which lowers the variance.
            factor = diffusion.detach() * (t > 0) / math.log(model.vocabulary)
            for tensor in progress:
                tensor.register_hook(factor.mul)
        rows = torch.where(
            t > 0, diffusion / (1 - _RECONSTRUCTION_SHARE), nll / _RECONSTRUCTION_SHARE
        ) + _prior(space)
        return (rows * batch.weights).sum(), rows.detach()


def _prior(space: Space) -> Tensor:
    """Returns KL(q(z_1 | x) ‖ N(0, I)), which is the same for every token as all embeddings have length 1."""
    signal = torch.sigmoid(-space.ends[1])
    width = space.table.shape[1]
    return (signal - width * (signal + F.logsigmoid(space.ends[1]))) / 2


@register("plaid")
class Plaid(Method):
    """Gaussian diffusion on learnt embeddings, with a learnt schedule."""

    title = "Plaid"
    process = "gaussian"
    sampler = GaussianSampler

    embedding_width: int = setting(16, gt=0)

    def bound(self, protocol: str) -> Bound:
        return GaussianBound()

    def network(self) -> Network:
        return GaussianDiT(self.dit, self.vocabulary.size, self.embedding_width)

    def training_cost(self, distilling: bool) -> Cost:
        """The logits are made again for the backward pass."""
        return Cost(3, 4)
