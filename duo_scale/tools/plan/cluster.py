"""The GPUs that a plan is made for. They need not be on this machine."""

import re
from dataclasses import replace

from duo_scale.errors import UserError
from duo_scale.runtime.gpus import GPUS, Gpu, gpu_by_name

DEFAULT_GPU = "h100"
DEFAULT_WORKERS = 8
DEFAULT_GPUS_PER_NODE = 8
# The share of the peak rate that a run reaches. This is an assumption, never measured on a GPU.
DEFAULT_UTILISATION = 0.3

# How much slower float32 is taken to be on an unknown card. It is the worst ratio of the known cards.
_FLOAT32_SLOWDOWN = 30


def find_gpu(name: str) -> Gpu:
    """Returns a card of the table by its name, or any other card that is given as GIGABYTES:TFLOPS."""
    if known := GPUS.get(name.lower()):
        return known
    figures = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?):([0-9]{1,6}(?:\.[0-9]+)?)", name)
    if figures is None or not (float(figures[1]) and float(figures[2])):
        raise UserError(
            f"unknown GPU {name!r}: choose one of {', '.join(GPUS)}, or give its gigabytes and dense "
            "bfloat16 TFLOP/s, as in --gpu 48:362"
        )
    gigabytes, tflops = map(float, figures.groups())
    return Gpu("GPU", gigabytes, tflops, tflops / _FLOAT32_SLOWDOWN)


def measured_gpu(name: str, gigabytes: float, tflops: float) -> Gpu:
    """Returns the card that CUDA calls `name`. One that the table lacks gets the measured figures."""
    known = gpu_by_name(name)
    if known is None:
        return Gpu(name, round(gigabytes), tflops, tflops / _FLOAT32_SLOWDOWN)
    # A card may come in several sizes.
    return replace(known, gigabytes=min(known.gigabytes, round(gigabytes)))


def card_named(label: str | None) -> str | None:
    """Returns the card that a site's label stands for, such as nvidia_a100-sxm4-40gb."""
    words = re.split(r"[^a-z0-9]+", (label or "").lower())
    if "a100" in words and {"40", "40g", "40gb"} & set(words):
        return "a100-40"
    return next((word for word in words if word in GPUS), None)
