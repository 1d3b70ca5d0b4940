"""What a step of each Ψ-sampler costs beside an ancestral one, at the authors' settings and 1024 steps."""

import functools
import statistics
from dataclasses import replace

import torch

from duo_scale.diffusion.schedule import linear_levels
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.rates import seconds
from duo_scale.sampling.psi import Psi
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tools.bench.measure import Figures
from duo_scale.tools.bench.setup import Setup

_PUBLISHED = (Psi(), 0.9), (Psi(schedule="rescale", eta=0.05), 0.9), (Psi(schedule="loop"), 0.95)
_STEPS, _STRIDE = 1024, 32


@torch.no_grad()
def step_costs(setup: Setup) -> Figures:
    """All call the same network, so that is timed once. Their draws are timed at evenly spaced steps."""
    network, plain = setup.frozen_network(setup.numerics), setup.sample_batch(linear_levels(_STEPS))
    tokens, device = UniformSampler().start(plain), setup.device
    noise = plain.on_host.noise
    call = functools.partial(network, tokens, plain.alpha(0.5))

    def step_seconds(sampler: UniformSampler, top_p: float) -> float:
        batch = replace(plain, top_p=top_p)
        steps = [
            functools.partial(sampler.step, logits, tokens, *move, noise.branch(f"{move}{number}"), batch)
            for number, move in enumerate(sampler.moves(batch)[_STRIDE // 2 :: _STRIDE])
        ]
        return body + statistics.mean(seconds(step, device) for step in steps)

    with keeping_freed_memory(device.type):
        logits = call()
        body = statistics.median(seconds(call, device) for _ in range(setup.repeats))
        ancestral = {top_p: step_seconds(UniformSampler(), top_p) for _, top_p in _PUBLISHED}
        ratios = {each.schedule: step_seconds(each, top_p) / ancestral[top_p] for each, top_p in _PUBLISHED}
    return {"network_seconds": body, **{f"{name}_to_ancestral": ratio for name, ratio in ratios.items()}}
