"""How fast a device multiplies matrices."""

import functools
import time
from collections.abc import Callable

import torch

from duo_scale.runtime.gpus import gpu_called

_QUICK_SIZE = {"cpu": 512, "cuda": 8192}


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """With the work that the action left queued on a GPU."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    started = time.perf_counter()
    action()
    wait(device)
    return time.perf_counter() - started


def product_rates(device: torch.device, dtype: torch.dtype, size: int, count: int) -> list[float]:
    """The FLOPs a second of `count` square products, after one to warm up."""
    left, right = torch.randn(2, size, size, device=device, generator=torch.Generator(device)).to(dtype)
    multiply = functools.partial(torch.mm, left, right, out=torch.empty_like(left))
    return [2 * size**3 / seconds(multiply, device) for _ in range(count + 1)][1:]


@functools.cache
def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """A known card's nominal rate, and otherwise the best of a few products."""
    if device.type == "cuda" and (gpu := gpu_called(torch.cuda.get_device_name(device))):
        return gpu.peak(str(dtype).removeprefix("torch."))
    return max(product_rates(device, dtype, _QUICK_SIZE[device.type], 8))
