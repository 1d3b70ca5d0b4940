"""Which samplers and distillers suit a method: those made for its process, and those that it asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duo_scale.methods.base import Method
    from duo_scale.methods.distiller import Distiller
    from duo_scale.sampling.base import Output, Sampler


def sampler_mismatch(sampler: type[Sampler], method: type[Method]) -> str | None:
    """Returns the reason why the sampler does not suit the method, or None if it does."""
    if sampler is method.sampler:
        return None
    if method.process not in sampler.processes and sampler.kind not in method.samplers:
        return _other_process(sampler.processes, method)
    return _other_output(sampler.reads, method)


def distiller_mismatch(distiller: type[Distiller], method: type[Method]) -> str | None:
    """Returns the reason why the distiller does not suit the method, or None if it does."""
    is_asked_for = distiller.kind in (method.distiller, *method.distillers)
    if method.process not in distiller.processes and not is_asked_for:
        return _other_process(distiller.processes, method)
    return _other_output("logits", method)


def _other_process(processes: Sequence[str], method: type[Method]) -> str:
    if not processes:
        return "it suits only the methods that ask for it"
    return f"it is made for the {' or '.join(processes)} process, and {method.title}'s is {method.process}"


def _other_output(needed: Output | None, method: type[Method]) -> str | None:
    if needed in (None, method.output):
        return None
    return f"it needs {needed}, and {method.title}'s network gives {method.output}"
