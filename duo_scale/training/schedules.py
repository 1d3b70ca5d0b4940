"""Learning-rate schedules, as a recipe chooses them."""

import math
from abc import abstractmethod

from duo_scale.config.components import Component, register, setting


class Schedule(Component):
    """A recipe chooses one with `train.schedule` or `distill.schedule`. The warm-up multiplies it."""

    role = "schedule"

    @abstractmethod
    def factor(self, progress: float) -> float:
        """Returns the share of the full rate, once `progress` in [0, 1) of the run or round is done."""


@register("constant")
class Constant(Schedule):
    def factor(self, progress: float) -> float:
        return 1.0


@register("cosine")
class Cosine(Schedule):
    final: float = setting(0.0, ge=0, le=1)

    def factor(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2


@register("wsd")
class WarmupStableDecay(Schedule):
    """Keeps the full rate, and then falls linearly to `final` over the last `decay` of the steps."""

    decay: float = setting(0.5, gt=0, le=1)
    final: float = setting(0.0, ge=0, le=1)

    def factor(self, progress: float) -> float:
        return self.final + (1 - self.final) * min(1.0, (1 - progress) / self.decay)
