"""What the training loop asks of a way to distil a model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from duo_scale.config.components import NOT_A_SETTING, Component, setting
from duo_scale.methods.base import Batch, Method
from duo_scale.methods.prompts import conditioned, without_some_prompts
from duo_scale.methods.suitability import distiller_mismatch
from duo_scale.models.network import Cost

if TYPE_CHECKING:
    from duo_scale.config.training import Window


class Distiller(Component):
    """A way to teach a student to sample in fewer steps, which a recipe chooses with `distill.kind`."""

    role = "distiller"
    # The processes that it is made for. A method of another process may still ask for it.
    processes: ClassVar[tuple[str, ...]] = ("uniform",)
    # The rounds are called RUN-{label}1, RUN-{label}2 and so on. With no label, the kind is used.
    label: ClassVar[str | None] = None
    # The networks that are trained beside the student, such as a critic. Each starts as the teacher.
    auxiliary_networks: ClassVar[tuple[str, ...]] = ()
    # The values of `rounds`, `lr`, `betas`, `ema`, `clip` and `weight_decay` where a recipe gives none.
    defaults: ClassVar[Mapping[str, Any]] = {}

    # The teacher's method, and the round that is being trained, counted from 1.
    method: Method = field(metadata=NOT_A_SETTING)
    round: int = field(default=1, metadata=NOT_A_SETTING)

    @classmethod
    def suits(cls, method: type[Method]) -> bool:
        """Says whether it can distil the method. A subclass may add conditions of its own."""
        return distiller_mismatch(cls, method) is None

    @abstractmethod
    def losses(self, networks: Mapping[str, Any], batch: Batch) -> Mapping[str, Tensor]:
        """Returns the weighted sum that each trained network minimises, by the network's name.

        `networks` holds "teacher", "student" and the auxiliary networks. The sums are differentiated
        together, so each must have a gradient only for its own network.
        """

    def cost(self) -> Cost:
        """Returns the work of one update on one row, for all the networks together."""
        return self.method.training_cost(distilling=True)

    def describe(self, step: int) -> dict[str, float]:
        """Returns figures to log beside the losses."""
        return {}

    def check(self) -> None:
        """Raises UserError if the settings do not suit the method's vocabulary, before anything is queued."""


class ProgressiveDistiller(Distiller):
    """The settings of DCD and SDTT, whose student imitates its teacher over a gap that doubles each round."""

    delta: float = setting(1 / 512, gt=0)
    # Only DCD reads the window. SDTT has one too, so that a recipe can give both the same settings.
    window: Window = field(default_factory=lambda: cast("Window", {"alpha": (0.0062, 0.9987)}))
    kl: Literal["student-teacher", "teacher-student"] = "student-teacher"

    def __post_init__(self) -> None:
        if self.round > 64 or self.gap > 1:
            raise ValueError(
                f"delta = {self.delta:g} doubles every round and would pass 1 within {self.round} rounds; "
                "lower delta or rounds"
            )

    @property
    def gap(self) -> float:
        """The time between the teacher's input and the student's in this round."""
        return self.delta * 2.0 ** (self.round - 1)

    def describe(self, step: int) -> dict[str, float]:
        return {"delta": self.gap}


@dataclass(frozen=True)
class DistillationLoss:
    """Gives a distiller its networks, each of which is shown the batch's prompts and earlier blocks clean."""

    distiller: Distiller
    teacher: Any
    auxiliary_networks: Mapping[str, Any] = field(default_factory=dict)

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, None]:
        """Returns the student's loss and then each auxiliary network's, in one tensor."""
        trained = {"student": model, **self.auxiliary_networks}
        networks = {"teacher": self.teacher, **trained}
        batch = without_some_prompts(batch, self.distiller.method)
        wrapped, batch = conditioned(list(networks.values()), batch)
        losses = self.distiller.losses(dict(zip(networks, wrapped, strict=True)), batch)
        return torch.stack([losses[name] for name in trained]), None

    def describe(self, step: int) -> dict[str, float]:
        return self.distiller.describe(step)
