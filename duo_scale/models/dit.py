"""The paper's diffusion transformer, and the autoregressive Transformer of the same blocks.

Parameters carry the names and order of the authors' checkpoints. The embeddings and the residual stream
stay in float32; the blocks and the output layer multiply in whatever type their weights have.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from duo_scale.config.components import added_setting, register, setting
from duo_scale.models.context import CONTEXT_FIELDS, NetworkContext
from duo_scale.models.cpu_forms import is_small_head
from duo_scale.models.head import Logits
from duo_scale.models.layers import (
    DiTBlock,
    KVCache,
    LocalMixing,
    SoftTokens,
    TimeEmbedding,
    TokenEmbedding,
    angles,
)
from duo_scale.models.network import Architecture, Network
from duo_scale.models.output_layer import OutputLayer
from duo_scale.runtime.hardware import Numerics

# Each FSDP group costs the host a millisecond a step. A few are enough to reduce one while the next computes.
_GROUP_PARAMETERS = 40_000_000
# Local mixing reads a token's neighbours whatever a mask says, and they may lie outside a cached call.
_FIELDS_WITH_MIXING = CONTEXT_FIELDS - {"attention_mask", "caches"}
_NO_CONTEXT = NetworkContext()


@register("dit")
class DiTShape(Architecture):
    """The sizes of a DiT. The defaults are the paper's."""

    can_be_causal = True

    width: int = setting(768, gt=0)
    blocks: int = setting(12, gt=0)
    heads: int = setting(12, gt=0)
    time_width: int = setting(128, gt=0)
    dropout: float = setting(0.1, ge=0, lt=1)
    # The positions that a convolution before each block mixes. The paper has none.
    mixing: int = added_setting(0, ge=0)

    def __post_init__(self) -> None:
        if self.mixing == 1 or (self.mixing and self.mixing % 2 == 0):
            raise ValueError(
                "mixing counts a position and as many on each side: give 3, 5, 7, … or 0 for none"
            )
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width {self.width} must be a multiple of twice the {self.heads} heads, "
                "as rotary positions turn pairs of coordinates"
            )

    def build(self, vocabulary: int, causal: bool) -> Network:
        return CausalTransformer(self, vocabulary) if causal else DiT(self, vocabulary)


class Denoiser(Protocol):
    """What the objectives and samplers of discrete diffusion need of a network."""

    @property
    def vocabulary(self) -> int: ...

    def __call__(
        self, tokens: Tensor | SoftTokens, alpha: Tensor, *, context: NetworkContext | None = None
    ) -> Logits: ...


class Transformer(Network):
    """The blocks and the output layer. A subclass brings the layers that make their input."""

    def __init__(self, shape: DiTShape, vocabulary: int, causal: bool, **inputs: nn.Module) -> None:
        super().__init__()
        self._shape = shape
        self.is_causal = causal
        for name, layer in inputs.items():
            self.add_module(name, layer)
        time_width = 0 if causal else shape.time_width
        self.blocks = nn.ModuleList()
        for depth in range(1, shape.blocks + 1):
            # With equal gains the stream's variance would double in every block. With these it grows by one.
            mixing = LocalMixing(shape.width, shape.mixing, causal, 1 / depth) if shape.mixing else None
            self.blocks.append(DiTBlock(shape.width, shape.heads, time_width, shape.dropout, causal, mixing))
        self.output_layer = OutputLayer(shape.width, vocabulary, time_width)

    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def matrices(self) -> list[Tensor]:
        """Returns the weights of attention and the MLPs. Modulation and mixing only scale each channel."""
        named = self.blocks.named_parameters()
        return [weight for name, weight in named if weight.dim() > 1 and ("attn" in name or "mlp" in name)]

    def fsdp_groups(self) -> list[list[nn.Module]]:
        blocks = list(self.units())
        block_parameters = sum(weight.numel() for weight in blocks[0].parameters())
        size = math.ceil(_GROUP_PARAMETERS / block_parameters)
        groups = [blocks[start : start + size] for start in range(0, len(blocks), size)]
        return [*groups, [self.output_layer]]

    def flops(self, length: int) -> int:
        """Counts the linear layers, attention, local mixing and the modulation."""
        shape = self._shape
        attention = 2 * length if self.is_causal else 4 * length
        modulation = 0 if self.is_causal else 12 * shape.time_width
        per_channel = length * (24 * shape.width + attention + 2 * shape.mixing) + modulation
        return shape.blocks * shape.width * per_channel

    def activation_bytes(self, length: int, number: int, device: str) -> int:
        shape = self._shape
        # What a token needs beyond what Network counts, starting with attention's and the norms' statistics.
        per_token = 4 * (shape.heads + 4)
        if shape.dropout:
            # There are two dropout masks, and a GPU keeps one byte for each of their entries.
            per_token += 2 * shape.width * (1 if device == "cuda" else number)
        if shape.mixing:
            per_token += 4 * shape.width
        if device == "cpu":
            # A CPU copies the values out of their projection and the result back, and keeps one width less.
            per_token -= shape.width * number
            if is_small_head(length, shape.width // shape.heads):
                # Queries, keys, values and the result are then in float32.
                per_token += 4 * shape.width * (4 - number)
        return (
            super().activation_bytes(length, number, device)
            + length * per_token
            + shape.width * (6 * number + 16)
        )

    def _tune_unit(self, unit: nn.Module, numerics: Numerics, recomputed: bool) -> None:
        """A block casts for itself, so that the residual stream stays in float32."""
        assert isinstance(unit, DiTBlock)
        unit.compiled = numerics.compile_blocks
        unit.recomputed = recomputed

    def run_block(
        self, number: int, stream: Tensor, time: Tensor | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Returns the stream after one block. `time` is a TimeEmbedding's output, or None if causal."""
        cos, sin = self._rotation(stream, cache.filled if cache else 0)
        return self.blocks[number](stream, time, cos, sin, cache)

    def _rotation(self, stream: Tensor, start: int, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the rotary cosines and sines of `positions`, which by default count from `start`."""
        if positions is None:
            positions = torch.arange(start, start + stream.shape[1], device=stream.device, dtype=stream.dtype)
        pairs_per_head = self._shape.width // self._shape.heads // 2
        for_all_heads = angles(positions.to(stream.dtype), pairs_per_head).unsqueeze(-2)
        return for_all_heads.cos(), for_all_heads.sin()

    def _run_blocks_and_head(
        self, stream: Tensor, time: Tensor | None, context: NetworkContext = _NO_CONTEXT
    ) -> Logits:
        cos, sin = self._rotation(stream, context.cached_tokens, context.positions)
        mask = context.attention_mask
        if mask is not None and mask.dim() == 3:
            # All heads share a row's mask.
            mask = mask[:, None]
        for number, block in enumerate(self.blocks):
            cache = context.caches[number] if context.caches else None
            stream = block(stream, time, cos, sin, cache, mask)
        if time is None or time.dim() == 2:
            return self.logits(stream, time)
        # The output layer takes one time a row, so each token becomes a row of its own.
        logits = self.logits(stream.flatten(0, 1)[:, None], time.flatten(0, 1))
        # It is copied, as FSDP's backward hook would be lost to an in-place change of a view.
        return replace(logits, hidden=logits.hidden.reshape(stream.shape).clone())


class DiT(Transformer):
    """The denoiser, in which every token attends to every other unless a context says otherwise."""

    vocab_embed: TokenEmbedding
    sigma_map: TimeEmbedding

    def __init__(self, shape: DiTShape, vocabulary: int) -> None:
        embedding = TokenEmbedding(vocabulary, shape.width)
        time = TimeEmbedding(shape.time_width)
        super().__init__(shape, vocabulary, causal=False, vocab_embed=embedding, sigma_map=time)
        self.context_fields = _FIELDS_WITH_MIXING if shape.mixing else CONTEXT_FIELDS

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(length) for _ in self.blocks]

    def forward(
        self, tokens: Tensor | SoftTokens, alpha: Tensor, *, context: NetworkContext | None = None
    ) -> Logits:
        """Returns logits for the clean tokens, given noisy ones [rows, length] and each row's α."""
        stream = self.vocab_embed(tokens)
        context = context or _NO_CONTEXT
        context.check(self, *stream.shape[:2])
        if context.token_alpha is not None:
            alpha = context.token_alpha
        time = self.sigma_map(-alpha.log().to(stream.dtype))
        return self._run_blocks_and_head(stream, time, context)


class CausalTransformer(Transformer):
    """The autoregressive Transformer, which has no time input."""

    vocab_embed: TokenEmbedding

    def __init__(self, shape: DiTShape, vocabulary: int) -> None:
        super().__init__(shape, vocabulary, causal=True, vocab_embed=TokenEmbedding(vocabulary, shape.width))
        self.context_fields = (_FIELDS_WITH_MIXING if shape.mixing else CONTEXT_FIELDS) - {"token_alpha"}

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(length) for _ in self.blocks]

    def forward(
        self, tokens: Tensor, caches: Sequence[KVCache] = (), *, context: NetworkContext | None = None
    ) -> Logits:
        """Returns logits for the token after each. With `caches`, the tokens follow those of earlier calls.

        Caches that are given in this way only ever grow, so they work with local mixing too.
        """
        if context is None:
            context = NetworkContext(caches=caches)
        elif caches:
            raise ValueError("with a context, give the caches as its field")
        else:
            context.check(self, *tokens.shape)
        return self._run_blocks_and_head(self.vocab_embed(tokens), None, context)
