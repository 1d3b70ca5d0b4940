"""Compares our code with the dense forms and with the device's matmul rate. It needs only torch."""

from collections.abc import Callable
from dataclasses import replace

from duo_scale.runtime.rates import peak_rate
from duo_scale.sampling.uniform import UniformSampler
from duo_scale.tools.bench import dense_forms, fast_forms
from duo_scale.tools.bench.host_case import host_time
from duo_scale.tools.bench.measure import Figures, isolated
from duo_scale.tools.bench.sampler_cases import nucleus_costs, psi_costs
from duo_scale.tools.bench.setup import LEVELS, Setup
from duo_scale.tools.bench.timing import time_form

_LARGE_VOCABULARY = 150_000


def _compared(name: str, setup: Setup, ours: Figures, flops_a_row: float) -> Figures:
    """Times the dense form of the case `name`, and sets our figures beside it."""
    dense = isolated(time_form, getattr(dense_forms, name), setup)
    flops_a_second = setup.rows * flops_a_row / ours["seconds"]
    figures = {
        "speedup": dense["seconds"] / ours["seconds"],
        "matmul_share": flops_a_second / ours["rate"],
        "seconds": ours["seconds"],
        "dense_seconds": dense["seconds"],
        "peak_bytes": ours["peak_bytes"],
        "dense_peak_bytes": dense["peak_bytes"],
        "matmul_rate": ours["rate"],
        "dense_matmul_rate": dense["rate"],
    }
    if setup.device_type == "cuda":
        figures["flop_utilisation"] = flops_a_second / peak_rate(setup.device, setup.numerics.dtype)
    return figures


def _case(name: str, setup: Setup, flops_a_row: float) -> Figures:
    return _compared(name, setup, isolated(time_form, getattr(fast_forms, name), setup), flops_a_row)


def curriculum_step(setup: Setup) -> Figures:
    return _case("curriculum_step", setup, setup.flops_of(setup.method.training_cost(distilling=False)))


def dcd_step(setup: Setup) -> Figures:
    return _case("dcd_step", setup, setup.flops_of(setup.distiller.cost()))


def sampling(setup: Setup) -> Figures:
    """Times the mean network call of a whole run. That includes the last call, which needs all logits."""
    cost = UniformSampler().cost(replace(setup, device_type="cpu").sample_batch(LEVELS))
    calls = cost.body
    repeats = setup.repeats if setup.device_type == "cuda" else 1
    whole_run = isolated(time_form, fast_forms.sampling, replace(setup, repeats=repeats), False)
    one_call = {**whole_run, "seconds": whole_run["seconds"] / calls}
    return _compared("sampling", setup, one_call, setup.flops_of(cost) / calls)


def nucleus(setup: Setup) -> Figures:
    return isolated(nucleus_costs, setup)


def psi(setup: Setup) -> Figures:
    return isolated(psi_costs, setup)


def latents(setup: Setup) -> Figures:
    return _case("latents", setup, 0)


def host(setup: Setup) -> Figures:
    return isolated(host_time)


def memory(setup: Setup) -> Figures:
    """Measures a small network's peak memory as tokens and K grow, beside the size of all its logits."""
    small = replace(setup, repeats=1, width=64, blocks=2, heads=2)
    longer = replace(small, rows=10 * small.rows)
    sizes = {"base_": small, "tenfold_": longer, "": replace(longer, vocabulary=_LARGE_VOCABULARY)}
    figures = {}
    for prefix, sized in sizes.items():
        figures[f"{prefix}peak_bytes"] = isolated(time_form, fast_forms.curriculum_step, sized)["peak_bytes"]
        figures[f"{prefix}logits_bytes"] = 4 * sized.rows * sized.length * sized.vocabulary
    return figures


CASES: dict[str, Callable[[Setup], Figures]] = {
    case.__name__: case for case in (curriculum_step, dcd_step, sampling, nucleus, psi, latents, memory, host)
}
