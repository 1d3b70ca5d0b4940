"""What a run with the authors' nucleus costs beside one without, by our search and by a sort."""

import functools
from dataclasses import replace
from unittest import mock

import torch

from duo_scale.diffusion.schedule import linear_levels
from duo_scale.models.dit import Denoiser
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.rates import seconds
from duo_scale.sampling import draws
from duo_scale.sampling.base import SampleBatch
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tools.bench import dense
from duo_scale.tools.bench.measure import Figures
from duo_scale.tools.bench.setup import Setup

_TOP_P = 0.9
_STEPS = 8, 32


@torch.no_grad()
def run_costs(setup: Setup) -> Figures:
    network = setup.frozen_network(setup.numerics)
    figures = {}
    with keeping_freed_memory(setup.device_type):
        # This compiles and allocates.
        _run_seconds(network, setup.sample_batch([0.5, 1]))
        for steps in _STEPS:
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
    body = without = searching = sorting = 0.0
    for alpha_t, alpha_s, noise in sampler.walk(plain):
        # The cache keeps the result of the timed call.
        call = functools.cache(functools.partial(network, tokens, plain.alpha(alpha_t)))
        body += seconds(call, device)
        step = functools.partial(sampler.step, call(), tokens, alpha_t, alpha_s, noise)
        without += seconds(functools.partial(step, plain), device)
        searching += seconds(functools.partial(step, cut), device)
        with mock.patch.object(draws, "cut_to_nucleus", lambda p, _, top_p: dense.nucleus(p, top_p)):
            sorting += seconds(functools.partial(step, cut), device)
    return body + without, body + searching, body + sorting
