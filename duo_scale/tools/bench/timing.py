"""Timing one form of one case, in the process that it has to itself."""

import statistics
from collections.abc import Callable

import torch

from duo_scale.errors import UserError
from duo_scale.runtime.hardware import fastest_precision
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.rates import matmul_throughputs, seconds
from duo_scale.tools.bench.fast_forms import Action
from duo_scale.tools.bench.measure import Figures, peak_bytes, reset_peak
from duo_scale.tools.bench.setup import Setup

_MATMUL_SIZE = {"cpu": 3072, "cuda": 8192}
# An action shorter than this is repeated, and the repeats are timed together.
_SHORTEST_TIMING = 0.2


def _matmul_rates(setup: Setup) -> list[float]:
    size = min(_MATMUL_SIZE[setup.device_type], 8 * setup.length)
    return matmul_throughputs(setup.device, getattr(torch, fastest_precision(setup.device)), size, 4)


def peak_memory(device: torch.device) -> int:
    """Returns the peak of a GPU's tensors, or on a CPU that of the whole process."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_bytes()


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        reset_peak()


def time_form(form: Callable[[Setup], Action], setup: Setup, warm_up: bool = True) -> Figures:
    """Returns the median time, the peak memory, and the best matmul rate measured between the timings."""
    device = setup.device
    times = []
    peaks = []
    try:
        with keeping_freed_memory(device.type):
            action = form(setup)
            count = 1
            if warm_up and seconds(action, device) < _SHORTEST_TIMING:
                # A quick action's first call says little about the later ones.
                count += int(_SHORTEST_TIMING / seconds(action, device))
            rates = _matmul_rates(setup)
            for _ in range(setup.repeats):
                reset_peak_memory(device)
                times.append(seconds(lambda: [action() for _ in range(count)], device) / count)
                peaks.append(peak_memory(device))
                rates += _matmul_rates(setup)
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU has too little memory for {setup.rows} rows; give fewer --rows") from None
    return {"seconds": statistics.median(times), "peak_bytes": max(peaks), "rate": max(rates)}
