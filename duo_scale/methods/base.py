"""What the training loop and the evaluator ask of a method."""

from __future__ import annotations

import functools
import typing
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from duo_scale.config.components import NOT_A_SETTING, Component
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.processes import TRAITS, TRAITS_OF_PROCESS
from duo_scale.diffusion.schedule import linear_levels
from duo_scale.errors import UserError
from duo_scale.models.block_layout import BlockLayout
from duo_scale.models.context import require_context
from duo_scale.models.dit import DiTShape
from duo_scale.models.network import Architecture, Cost, Network
from duo_scale.sampling.base import Output, Sampler, Vocabulary
from duo_scale.sampling.blocks import InBlocks
from duo_scale.sampling.guidance import GuidedSteps, WithAndWithoutPrompt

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
        """Returns the weighted sum to differentiate, and each row's mean loss a token."""
        ...

    def describe(self, step: int) -> dict[str, float]:
        """Returns the objective's own settings at a step, for the logs."""
        return {}


class Bound(Objective):
    """An objective that a network is scored on."""

    # True of discrete diffusion, where near t = 0 a token is corrupted with chance t and then weighs 1/t.
    has_rare_losses = False

    @property
    def unscored(self) -> int | None:
        """The token that adds nothing to the loss where the text itself holds it."""
        return None


def _checked(build: Callable[[Method], Network]) -> Callable[[Method], Network]:
    """Wraps a method's `network`, so that it refuses a network which lacks what the method needs."""

    @functools.wraps(build)
    def build_and_check(method: Method) -> Network:
        network: Any = build(method)
        kind = method.architecture.kind
        require_context(network, kind, method.needs_context, f"the method {method.kind}")
        layout = method.block_layout
        if layout and method.needs_context:
            raise UserError(f"the method {method.kind} gives a context of its own, so it cannot take blocks")
        if layout:
            require_context(network, kind, layout.context_fields, "objective.block")
        elif method.architecture.predicts_next_token and not method.is_causal:
            raise UserError(
                f"the network {kind} denoises only in blocks: use uniform or masked diffusion, and set "
                "objective.block, which may be as large as data.length"
            )
        sampler = method.own_sampler()
        require_context(network, kind, sampler.needs_context, f"the sampler {sampler.kind}")
        # A wrapper that has only the network, such as that of prompts, must know what its logits predict.
        network.is_causal = method.is_causal
        network.block_layout = layout
        return network

    return build_and_check


def _is_set_for_its_process(method: type[Method], name: str) -> bool:
    """Says whether the attribute comes from a class with the method's process, or from a plain mixin."""
    owner = next((base for base in method.__mro__ if name in vars(base)), Method)
    return owner is not Method and getattr(owner, "process", method.process) == method.process


def _apply_process(method: type[Method]) -> None:
    """Gives a method what its process implies, in place of what it inherits from another process."""
    implied: dict[str, Any]
    if method.process in TRAITS_OF_PROCESS:
        implied = dict.fromkeys(TRAITS, False) | TRAITS_OF_PROCESS[method.process]
    else:
        # These would run on a new process without an error, and give wrong results.
        implied = {
            "keeps_unmasked_tokens": False,
            "sampler": None,
            "own_sampler": Method.own_sampler,
            "samplers": (),
            "distiller": None,
            "distillers": (),
        }
    for name, value in implied.items():
        if not _is_set_for_its_process(method, name):
            setattr(method, name, value)


class Method(Component):
    """A way to train, score and sample a network, which a recipe chooses with `objective.kind`."""

    role = "method"
    # Any word that names the noise. A built-in process implies the four traits that follow.
    process: ClassVar[str]
    # Each position predicts the next token from those before it, so the likelihood is exact.
    is_causal: ClassVar[bool] = False
    # `vocabulary.mask` is one of the network's ids. It is added where the tokenizer has no mask token.
    has_mask_token: ClassVar[bool] = False
    # A token that is not masked is known to be clean, whatever the network says of it.
    keeps_unmasked_tokens: ClassVar[bool] = False
    # The network reads noisy vectors and not tokens, so it cannot be shown a clean prompt in training.
    has_continuous_latents: ClassVar[bool] = False
    output: ClassVar[Output] = "logits"
    # Used unless another is asked for.
    sampler: ClassVar[type[Sampler]]
    # The kind of Distiller that is used unless `distill.kind` names another.
    distiller: ClassVar[str | None] = None
    # The kinds of samplers and distillers that suit it although they are made for other processes.
    samplers: ClassVar[tuple[str, ...]] = ()
    distillers: ClassVar[tuple[str, ...]] = ()
    # Whether `vocabulary.counts` is filled in.
    needs_counts: ClassVar[bool] = False

    vocabulary: Vocabulary = field(default=Vocabulary(0), metadata=NOT_A_SETTING)
    architecture: Architecture = field(default=DiTShape(), metadata=NOT_A_SETTING)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "process"):
            _apply_process(cls)
        # A method that brings a network of its own need not call super() to have it checked.
        if "network" in vars(cls):
            cls.network = _checked(cls.network)  # type: ignore[method-assign]

    @property
    def needs_context(self) -> Collection[str]:
        """The fields of a NetworkContext that the losses give the network. A subclass may assign a tuple."""
        return ()

    @property
    def block_layout(self) -> BlockLayout | None:
        """How a row is cut into blocks, or None if it is denoised whole."""
        return None

    @property
    def dropped_prompt_share(self) -> float:
        """The share of rows that are trained without their prompt."""
        return 0.0

    @abstractmethod
    def bound(self, protocol: Protocol) -> Bound:
        """Returns what validation and `evaluate` score: the negative log-likelihood, or a bound on it."""

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum to differentiate, and each row's mean loss. By default it is the bound."""
        return self.bound("paper").loss(model, batch)

    def describe(self, step: int) -> dict[str, float]:
        """Returns figures to log beside the loss, such as a schedule's value at this step."""
        return {}

    @_checked
    def network(self) -> Network:
        """Builds a new network. It may be called on the meta device."""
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
        """Returns the default sampler. Override this to give it some of the method's settings."""
        return self.sampler()

    def row_sampler(self, chosen: Sampler | None = None, guidance: float = 1.0) -> Sampler:
        """Returns what draws whole rows with the chosen sampler or its own, or else with guidance."""
        sampler = GuidedSteps(guidance=guidance) if guidance != 1 else chosen or self.own_sampler()
        if self.block_layout:
            if sampler.needs_context:
                raise UserError(
                    f"the sampler {sampler.kind} gives a context of its own, so it cannot take blocks"
                )
            sampler = InBlocks(each_block=sampler, layout=self.block_layout)
        return WithAndWithoutPrompt(of_both=sampler) if guidance != 1 else sampler

    def sampling_levels(self, steps: int) -> list[float]:
        """Returns the values of α that a sampler passes through."""
        return linear_levels(steps)

    def training_cost(self, distilling: bool) -> Cost:
        """Returns one row's work in training. A backward pass costs two forward ones, and a teacher one."""
        passes = 4 if distilling else 3
        return Cost(passes, passes)

    def scoring_cost(self, protocol: Protocol) -> Cost:
        """Returns the work of scoring one row once."""
        return Cost(1, 1)
