"""What nucleus sampling and the Ψ-samplers cost, beside plain ancestral sampling."""

import functools
import statistics
from dataclasses import replace
from unittest import mock

import torch

from duo_scale.diffusion.schedule import linear_levels
from duo_scale.models.dit import Denoiser
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.rates import seconds
from duo_scale.sampling import draws
from duo_scale.sampling.base import SampleBatch
from duo_scale.sampling.psi import Psi
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tools.bench import dense
from duo_scale.tools.bench.measure import Figures
from duo_scale.tools.bench.setup import Setup

_TOP_P = 0.9
_NUCLEUS_STEPS = 8, 32
# The authors' Ψ-samplers, each with its top-p.
_PUBLISHED_PSI = (Psi(), 0.9), (Psi(schedule="rescale", eta=0.05), 0.9), (Psi(schedule="loop"), 0.95)
_PSI_STEPS = 1024
_PSI_STRIDE = 32


@torch.no_grad()
def nucleus_costs(setup: Setup) -> Figures:
    """Compares a run without a nucleus with runs that find the authors' by our search and by a sort."""
    network = setup.frozen_network(setup.numerics)
    figures = {}
    with keeping_freed_memory(setup.device_type):
        # This compiles and allocates.
        _run_seconds(network, setup.sample_batch([0.5, 1]))
        for steps in _NUCLEUS_STEPS:
            plain, searching, sorting = _run_seconds(network, setup.sample_batch(linear_levels(steps)))
            figures[f"plain_seconds_{steps}_steps"] = plain
            figures[f"nucleus_to_plain_{steps}_steps"] = searching / plain
            figures[f"sorted_to_plain_{steps}_steps"] = sorting / plain
    return figures


def _run_seconds(network: Denoiser, plain: SampleBatch) -> tuple[float, float, float]:
    """Times one run without a nucleus, with ours and with the sorted one.

    The three share each call of the network and then take turns, so a machine whose speed drifts slows them
    alike.
    """
    sampler = UniformSampler()
    cut = replace(plain, top_p=_TOP_P)
    tokens = sampler.start(plain)
    device = tokens.device
    in_network = 0.0
    without = 0.0
    searching = 0.0
    sorting = 0.0
    for alpha_t, alpha_s, noise in sampler.walk(plain):
        # The cache keeps the result of the timed call.
        call = functools.cache(functools.partial(network, tokens, plain.alpha(alpha_t)))
        in_network += seconds(call, device)
        step = functools.partial(sampler.step, call(), tokens, alpha_t, alpha_s, noise)
        without += seconds(functools.partial(step, plain), device)
        searching += seconds(functools.partial(step, cut), device)
        with mock.patch.object(draws, "cut_to_nucleus", lambda p, _, top_p: dense.nucleus(p, top_p)):
            sorting += seconds(functools.partial(step, cut), device)
    return in_network + without, in_network + searching, in_network + sorting


@torch.no_grad()
def psi_costs(setup: Setup) -> Figures:
    """Compares a step of each Ψ-sampler with an ancestral step, at the authors' settings.

    All call the same network, so that is timed once. Their draws are timed at evenly spaced steps.
    """
    network = setup.frozen_network(setup.numerics)
    device = setup.device
    plain = setup.sample_batch(linear_levels(_PSI_STEPS))
    tokens = UniformSampler().start(plain)
    noise = plain.on_host.noise
    call = functools.partial(network, tokens, plain.alpha(0.5))

    def step_seconds(sampler: UniformSampler, top_p: float) -> float:
        batch = replace(plain, top_p=top_p)
        timed_moves = sampler.moves(batch)[_PSI_STRIDE // 2 :: _PSI_STRIDE]
        steps = [
            functools.partial(sampler.step, logits, tokens, *move, noise.branch(f"{move}{number}"), batch)
            for number, move in enumerate(timed_moves)
        ]
        return network_seconds + statistics.mean(seconds(step, device) for step in steps)

    with keeping_freed_memory(device.type):
        logits = call()
        network_seconds = statistics.median(seconds(call, device) for _ in range(setup.repeats))
        ancestral = {top_p: step_seconds(UniformSampler(), top_p) for _, top_p in _PUBLISHED_PSI}
        figures = {"network_seconds": network_seconds}
        for sampler, top_p in _PUBLISHED_PSI:
            figures[f"{sampler.schedule}_to_ancestral"] = step_seconds(sampler, top_p) / ancestral[top_p]
    return figures
