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

_PRODUCT_SIZE = {"cpu": 3072, "cuda": 8192}
# An action shorter than this is timed in a row of many.
_SHORTEST_TIMING = 0.2


def _rates(setup: Setup) -> list[float]:
    size = min(_PRODUCT_SIZE[setup.device_type], 8 * setup.length)
    return matmul_throughputs(setup.device, getattr(torch, fastest_precision(setup.device)), size, 4)


def _peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_bytes()


def time_form(form: Callable[[Setup], Action], setup: Setup, warm_up: bool = True) -> Figures:
    """The median time, and the best rate of matmuls before, between and after the timings."""
    device, times, peaks = setup.device, [], []
    try:
        with keeping_freed_memory(device.type):
            action = form(setup)
            first = seconds(action, device) if warm_up else _SHORTEST_TIMING
            # A quick action's first call says little about the later ones.
            count = int(_SHORTEST_TIMING / seconds(action, device)) + 1 if first < _SHORTEST_TIMING else 1
            rates = _rates(setup)
            for _ in range(setup.repeats):
                torch.cuda.reset_peak_memory_stats(device) if device.type == "cuda" else reset_peak()
                times.append(seconds(lambda: [action() for _ in range(count)], device) / count)
                peaks.append(_peak(device))
                rates += _rates(setup)
    except torch.OutOfMemoryError:
        raise UserError(f"the GPU has too little memory for {setup.rows} rows; give fewer --rows") from None
    return {"seconds": statistics.median(times), "peak_bytes": max(peaks), "rate": max(rates)}
