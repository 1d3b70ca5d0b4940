"""Each case in eager PyTorch, as the equations read, with our blocks, precision and fused optimiser.

The curriculum embeds only each token's top k, as the authors' code now does too.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from duo_scale.diffusion.latents import SparseLatents
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.diffusion.truncation import top_k_needed
from duo_scale.methods.base import Batch
from duo_scale.models.dit import DiT
from duo_scale.models.layers import SoftTokens
from duo_scale.runtime.hardware import Numerics
from duo_scale.tools.bench import dense
from duo_scale.tools.bench.fast_forms import Action
from duo_scale.tools.bench.setup import CURRICULUM, DISTILLATION, LEVELS, OPTIMIZATION, Setup


def _logits(setup: Setup, network: DiT, inputs: Tensor | SoftTokens, alpha: Tensor) -> Tensor:
    dtype = setup.numerics.dtype
    with torch.autocast(setup.device_type, dtype, enabled=dtype != torch.float32):
        hidden = network(inputs, alpha).hidden
        return network.output_layer.linear(hidden.flatten(0, 1)).float()


def _training(setup: Setup, loss_of: Callable[[DiT, Batch], Tensor]) -> Action:
    network = setup.network().to(setup.device)
    steps = itertools.count()
    weights = list(network.parameters())
    averages = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.AdamW(weights, OPTIMIZATION.lr / OPTIMIZATION.warmup, weight_decay=0, fused=True)

    def step() -> Tensor:
        loss = loss_of(network, setup.batch(next(steps)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, OPTIMIZATION.clip)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, list[Tensor](weights), 1 - OPTIMIZATION.ema)
        return loss.detach()

    return step


def _latents(setup: Setup, clean: Tensor, *mus: Tensor) -> list[Tensor]:
    """Returns w/σ [rows, length, K] at each level, for one ε."""
    epsilon = torch.randn(clean.numel(), setup.vocabulary, device=setup.device)
    flat = (
        dense.gaussian_latents(epsilon, clean.flatten(), mu.repeat_interleave(setup.length)) for mu in mus
    )
    return [latents.unflatten(0, clean.shape) for latents in flat]


def curriculum_step(setup: Setup) -> Action:
    window = GaussianWindow(CURRICULUM.window, setup.vocabulary)
    top_k = top_k_needed(CURRICULUM.tau, window.least_sigma, setup.vocabulary) or setup.vocabulary - 1

    def loss(network: DiT, batch: Batch) -> Tensor:
        level = window.at(batch.time)
        soft = SparseLatents.draw(batch.tokens, level, CURRICULUM.tau, setup.vocabulary, top_k, batch.noise)
        logits = _logits(setup, network, soft, level.alpha)
        alpha = level.alpha.repeat_interleave(setup.length)
        slope = level.slope.repeat_interleave(setup.length)
        return dense.nelbo(logits, batch.tokens.flatten(), soft.tokens.flatten(), alpha, slope).mean()

    return _training(setup, loss)


def dcd_step(setup: Setup) -> Action:
    window = GaussianWindow(DISTILLATION.window, setup.vocabulary)
    delta = DISTILLATION.delta
    teacher = setup.frozen_network(Numerics(setup.numerics.dtype), seed=1)

    def loss(network: DiT, batch: Batch) -> Tensor:
        t = (batch.time + delta).clamp(max=1)
        noisier = window.at(t)
        cleaner = window.at(t - delta)
        z_t, z_s = (w.argmax(-1) for w in _latents(setup, batch.tokens, noisier.mu, cleaner.mu))
        target = _logits(setup, teacher, z_s, cleaner.alpha)
        return dense.kl(_logits(setup, network, z_t, noisier.alpha), target).mean()

    return _training(setup, loss)


def sampling(setup: Setup) -> Action:
    """Returns one step of the sampler, as in this form all steps cost the same."""
    network = setup.frozen_network(Numerics(setup.numerics.dtype))
    tokens = setup.batch(0).tokens
    middle = len(LEVELS) // 2
    alpha_t = LEVELS[middle - 1]
    alpha_s = LEVELS[middle]
    level = torch.full((setup.rows,), alpha_t, device=setup.device)

    def step() -> Tensor:
        p = _logits(setup, network, tokens, level).softmax(-1, dtype=torch.float64)
        return torch.multinomial(dense.posterior(p, tokens.flatten(), alpha_t, alpha_s), 1)

    return step


def latents(setup: Setup) -> Action:
    batch = setup.batch(0)
    window = GaussianWindow(DISTILLATION.window, setup.vocabulary)
    noisier = window.at(batch.time).mu
    cleaner = window.at(batch.time / 2).mu
    return lambda: [w.argmax(-1) for w in _latents(setup, batch.tokens, noisier, cleaner)]
