"""What the rest of the kit asks of a network."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from duo_scale.config.components import Component
from duo_scale.models.block_layout import BlockLayout
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache
from duo_scale.models.output_layer import OutputLayer
from duo_scale.models.parameters import assign_parameters, has_tied_output, low_precision_names, parameters_of
from duo_scale.runtime.compiler import compiled
from duo_scale.runtime.hardware import Numerics


class Cost(NamedTuple):
    """The work on one row, in forward passes through a network's body and through its output layer."""

    body: float
    head: float


class Network(nn.Module, ABC):
    """A network takes tokens [rows, length] and, unless it is causal, each row's α. It returns `logits(…)`.

    The units and the output layer multiply in the run's precision. Everything else stays in float32.
    """

    output_layer: OutputLayer
    _compile_head = False
    # The fields of a NetworkContext that `forward` honours, when it is given one as `context`.
    context_fields: frozenset[str] = frozenset()
    # Its method sets this, if it denoises a row one block after another.
    block_layout: BlockLayout | None = None

    @abstractmethod
    def units(self) -> Sequence[nn.Module]:
        """Returns the blocks. Each is sharded, compiled and recomputed on its own."""

    def matrices(self) -> list[Tensor]:
        """Returns the weights that an optimiser such as Muon treats as linear maps."""
        return [weight for weight in parameters_of(self.units()) if weight.dim() > 1]

    def fsdp_groups(self) -> list[list[nn.Module]]:
        """Returns the modules that are gathered together, the output layer last. Each must run once."""
        return [[unit] for unit in (*self.units(), self.output_layer)]

    @abstractmethod
    def flops(self, length: int) -> int:
        """Returns the FLOPs of one row's forward pass, without the output layer."""

    def activation_bytes(self, length: int, number: int, device: str) -> int:
        """Tells `plan` what a unit keeps of a row for its backward pass, at `number` bytes a number."""
        # A Transformer block keeps four widths in float32 for its norms, 10 for its MLP and 8 for attention.
        return length * self.width * (16 + 18 * number)

    def new_caches(self, length: int) -> list[KVCache]:
        """A causal network that returns caches is called with them, and with only the newest tokens."""
        return []

    @property
    def vocabulary(self) -> int:
        return self.output_layer.linear.out_features

    @property
    def width(self) -> int:
        return self.output_layer.linear.in_features

    def logits(self, stream: Tensor, time: Tensor | None = None) -> Logits:
        hidden, weight, bias = self.output_layer(stream, time)
        return Logits(hidden, weight, bias, self.vocabulary, self._compile_head)

    def tokens_read(self, length: int) -> int:
        """Returns how many tokens a loss passes through the network for one row."""
        return self.block_layout.tokens_read(length) if self.block_layout else length

    def flops_of(self, cost: Cost, length: int, vocabulary: int | None = None) -> float:
        """Returns the FLOPs that `cost` comes to for one row. `vocabulary` may count the padding."""
        head_flops = 2 * length * self.width * (vocabulary or self.vocabulary)
        return cost.body * self.flops(self.tokens_read(length)) + cost.head * head_flops

    def for_inference(self, weights: dict[str, Tensor], device: torch.device, numerics: Numerics) -> Self:
        """Gives this network, which may be on the meta device, these weights for good."""
        # As in training, buffers keep their type.
        low_precision = {name: weights[name].to(numerics.dtype) for name in low_precision_names(self)}
        assign_parameters(self, weights | low_precision)
        self.tune(numerics)
        self.to(device).eval().requires_grad_(False)
        self.output_layer.freeze()
        return self

    def tune(self, numerics: Numerics, activation_checkpointing: bool = False) -> None:
        """Applies a run's precision, and chooses what is compiled and what is recomputed."""
        self._compile_head = numerics.compile_head
        if has_tied_output(self):
            self.output_layer.product_dtype = numerics.dtype
        if self.width < numerics.least_compiled_width:
            numerics = replace(numerics, compile_blocks=False)
        for unit in self.units():
            self._tune_unit(unit, numerics, activation_checkpointing)

    def _tune_unit(self, unit: nn.Module, numerics: Numerics, recomputed: bool) -> None:
        unit.forward = functools.partial(_run_unit, unit, numerics, recomputed)


def _run_unit(unit: nn.Module, numerics: Numerics, recomputed: bool, *inputs: Any, **options: Any) -> Any:
    """Gives a unit that knows nothing of precision its inputs in its weights' type, and returns float32."""
    forward = type(unit).forward
    # A cache's length changes with every token, and each would be compiled anew.
    is_cached = any(isinstance(value, KVCache) for value in tree_leaves((inputs, options)))
    if numerics.compile_blocks and not is_cached:
        forward = compiled(forward, inputs[0].device.type)
    if recomputed and torch.is_grad_enabled():
        forward = functools.partial(checkpoint, forward, use_reentrant=False)
    inputs, options = _cast((inputs, options), numerics.dtype)
    return _cast(forward(unit, *inputs, **options), torch.float32)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, values)


class Architecture(Component):
    """A network's settings, which a recipe chooses with `model.kind`."""

    role = "network"
    # Whether `build` can make a network in which no token sees a later one.
    can_be_causal: ClassVar[bool] = False
    # Whether each position predicts the next token in every form of it, as in a pretrained causal model.
    predicts_next_token: ClassVar[bool] = False

    @property
    def max_positions(self) -> int | None:
        """The longest text that the network can read. None stands for the rows that it was trained on."""
        return None

    @abstractmethod
    def build(self, vocabulary: int, causal: bool) -> Network: ...


class FromSource(Architecture):
    """A network that starts from a Hugging Face model's weights, and so reads that model's tokens."""

    # The class of transformers that loads it.
    loader: ClassVar[str] = "AutoModelForMaskedLM"

    # A name on the hub, or a folder.
    source: str


class Pretrained(FromSource):
    """A network of any shape, whose parameters `convert` makes from a Hugging Face model's weights."""

    @abstractmethod
    def convert(self, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Makes this network's parameters from the model's. Raises ValueError if it cannot take the model."""
