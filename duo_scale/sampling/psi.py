"""Ψ-samplers and ReMDM: ancestral steps that put some noise back, so that the model can mend its text.

Every marginal stays that of the forward process, whatever the schedule.
"""

from abc import abstractmethod
from itertools import pairwise
from typing import Literal

import torch

from duo_scale.config.components import added_setting, register
from duo_scale.sampling.ancestral import Ancestral
from duo_scale.sampling.base import SampleBatch
from duo_scale.sampling.masked import MaskedSampler
from duo_scale.sampling.uniform import UniformSampler

_READ_BY = {"eta": ("cap", "rescale", "loop"), "kappa": ("constant",), "hold": ("loop",), "during": ("loop",)}


class Renoising(Ancestral):
    schedule: Literal["cap", "rescale", "loop", "constant"] = "cap"
    eta: float = added_setting(0.01, ge=0, le=1)
    kappa: float = added_setting(0.99, ge=0, le=1)
    # The loop holds α at this value, between these shares of the steps.
    hold: float = added_setting(0.9, gt=0.001, lt=0.999)
    during: tuple[float, float] = added_setting((0.45, 0.95))

    def __post_init__(self) -> None:
        for name, schedules in _READ_BY.items():
            if self.schedule not in schedules and getattr(self, name) != getattr(Renoising, name):
                raise ValueError(f"{name} has an effect only with the schedule {' or '.join(schedules)}")
        if not 0 < self.during[0] < self.during[1] < 1:
            raise ValueError("during needs two shares of the steps, rising, between 0 and 1")

    @abstractmethod
    def _most_sigma(self, room: float, alpha_s: float) -> float: ...

    def moves(self, batch: SampleBatch) -> list[tuple[float, float]]:
        if self.schedule != "loop":
            return super().moves(batch)
        first, last = batch.levels[0], max(batch.levels[-2], self.hold)
        (start, end), shares = self.during, torch.linspace(0, 1, self.calls(batch), dtype=torch.float64)
        to_come, done = (1 - shares / start).clamp(min=0), ((shares - end) / (1 - end)).clamp(min=0)
        levels = self.hold - (self.hold - first) * to_come + (last - self.hold) * done
        return list(pairwise([first, *levels[1:].tolist(), 1.0]))

    def sigma(self, alpha_t: float, alpha_s: float) -> float:
        room = min(1, (1 - alpha_s) / alpha_t) if alpha_t else 1
        wanted = {
            "cap": self.eta,
            "rescale": self.eta * room,
            "loop": self.eta * (alpha_t == alpha_s),
            "constant": (1 - self.kappa) * (1 - alpha_s),
        }
        return 0.0 if alpha_s == 1 else min(wanted[self.schedule], self._most_sigma(room, alpha_s))


@register("psi")
class Psi(Renoising, UniformSampler):
    def _most_sigma(self, room: float, alpha_s: float) -> float:
        """Where κ reaches 0."""
        return 1 - alpha_s


@register("remdm")
class Remdm(Renoising, MaskedSampler):
    # SEDD's scores of a masked token are its logits, up to a constant.
    reads = None

    def _most_sigma(self, room: float, alpha_s: float) -> float:
        """Where every mask is lifted to make up for the new ones."""
        return room
