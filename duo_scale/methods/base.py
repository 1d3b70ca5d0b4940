"""What the training loop and the evaluator ask of a method."""

from __future__ import annotations

import typing
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from duo_scale.config.components import NOT_A_SETTING, Component
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import linear_levels
from duo_scale.errors import UserError
from duo_scale.models.dit import DiTShape
from duo_scale.models.network import Architecture, Cost, Network
from duo_scale.sampling.base import Output, Process, Sampler, Vocabulary

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


@dataclass(frozen=True)
class Batch:
    """Some rows of a global batch, with all the randomness that belongs to them."""

    tokens: Tensor  # [rows, length]
    time: Tensor  # [rows], stratified over (0, 1)
    noise: Noise
    weights: Tensor  # [rows], each row's share of the gradient; 0 for padding
    step: int = 0  # updates finished before this one
    # [rows, length]: true on prompts, which the network is shown clean and is not scored on. None for text.
    given: Tensor | None = None
    # Makes the same batch on the CPU, for an objective that must know something of it without a wait.
    on_host: Callable[[], Batch] | None = None


class Objective(typing.Protocol):
    """A loss to train on. Each takes the kind of network that its method has."""

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weighted sum to differentiate, and each row's mean loss a token."""
        ...

    def describe(self, step: int) -> dict[str, float]:
        """The objective's own settings at a step, for the logs."""
        return {}


class Bound(Objective):
    """An objective that a network is scored on."""

    # Discrete diffusion: near t = 0 a token is corrupted with chance t, and then weighs about 1/t.
    has_rare_losses = False

    @property
    def unscored(self) -> int | None:
        """The token that adds nothing to the loss where the text itself holds it."""
        return None


class Method(Component):
    """A way to train, score and sample a network, which a recipe chooses with `objective.kind`."""

    role = "method"
    process: ClassVar[Process]
    output: ClassVar[Output] = "logits"
    # Used unless another is asked for.
    sampler: ClassVar[type[Sampler]]
    # The kind of Distiller that is used unless `distill.kind` names another.
    distiller: ClassVar[str | None] = None
    # Whether `vocabulary.counts` is filled in.
    needs_counts: ClassVar[bool] = False

    vocabulary: Vocabulary = field(default=Vocabulary(0), metadata=NOT_A_SETTING)
    architecture: Architecture = field(default=DiTShape(), metadata=NOT_A_SETTING)

    @abstractmethod
    def bound(self, protocol: Protocol) -> Bound:
        """What validation and `evaluate` score: the negative log-likelihood, or an upper bound on it."""

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weighted sum to differentiate, and each row's mean loss a token. By default it is the bound."""
        return self.bound("paper").loss(model, batch)

    def describe(self, step: int) -> dict[str, float]:
        """Figures to log beside the loss, such as a schedule's value at this step."""
        return {}

    def network(self) -> Network:
        if self.is_causal and not self.architecture.can_be_causal:
            raise UserError(
                f"the network {self.architecture.kind} has no causal form, which {self.title} needs, as a "
                "baseline or as the judge builtin:ar. Give it one, or change baselines and evaluate.judge"
            )
        return self.architecture.build(self.vocabulary.size, self.is_causal)

    @property
    def dit(self) -> DiTShape:
        """The recipe's sizes, for a method whose `network` is one of its own."""
        if not isinstance(self.architecture, DiTShape):
            raise UserError(f"{self.title} needs the network dit, and cannot use {self.architecture.kind}")
        return self.architecture

    def own_sampler(self) -> Sampler:
        """Override this to give the sampler some of the method's settings."""
        return self.sampler()

    def sampling_levels(self, steps: int) -> list[float]:
        """The values of α that a sampler passes through."""
        return linear_levels(steps)

    def training_cost(self, distilling: bool) -> Cost:
        """A backward pass costs two forward ones, and a teacher one more."""
        return Cost(3 + distilling, 3 + distilling)

    def scoring_cost(self, protocol: Protocol) -> Cost:
        return Cost(1, 1)

    @property
    def is_causal(self) -> bool:
        return self.process == "autoregressive"
