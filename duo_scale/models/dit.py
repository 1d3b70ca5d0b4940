"""The paper's diffusion transformer, and the autoregressive Transformer of the same blocks.

Parameters carry the names and order of the authors' checkpoints. The embeddings and the residual stream
stay in float32; the blocks and the output layer multiply in whatever type their weights have.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from duo_scale.config.components import added_setting, register, setting
from duo_scale.models.cpu_forms import is_small_head
from duo_scale.models.head import Logits
from duo_scale.models.layers import (
    Block,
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


@register("dit")
class DiTShape(Architecture):
    """The defaults are the paper's."""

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

    def __call__(self, tokens: Tensor | SoftTokens, alpha: Tensor) -> Logits: ...


class Transformer(Network):
    """The blocks and the output layer. A subclass brings the layers that make their input."""

    def __init__(self, shape: DiTShape, vocabulary: int, causal: bool, **inputs: nn.Module) -> None:
        super().__init__()
        self._shape, self._causal = shape, causal
        for name, layer in inputs.items():
            self.add_module(name, layer)
        time_width = 0 if causal else shape.time_width
        self.blocks = nn.ModuleList()
        for depth in range(1, shape.blocks + 1):
            # With equal gains the stream's variance would double in every block. With these it grows by one.
            mixing = LocalMixing(shape.width, shape.mixing, causal, 1 / depth) if shape.mixing else None
            self.blocks.append(Block(shape.width, shape.heads, time_width, shape.dropout, causal, mixing))
        self.output_layer = OutputLayer(shape.width, vocabulary, time_width)

    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def matrices(self) -> list[Tensor]:
        """Those of attention and the MLPs. Modulation and mixing only scale each channel."""
        named = self.blocks.named_parameters()
        return [each for name, each in named if each.dim() > 1 and ("attn" in name or "mlp" in name)]

    def fsdp_groups(self) -> list[list[nn.Module]]:
        blocks = list(self.units())
        size = math.ceil(_GROUP_PARAMETERS / sum(weight.numel() for weight in blocks[0].parameters()))
        return [*(blocks[start : start + size] for start in range(0, len(blocks), size)), [self.output_layer]]

    def flops(self, length: int) -> int:
        """The linear layers, attention, local mixing and the modulation."""
        shape = self._shape
        attention, modulation = (2 * length, 0) if self._causal else (4 * length, 12 * shape.time_width)
        return (
            shape.blocks
            * shape.width
            * (length * (24 * shape.width + attention + 2 * shape.mixing) + modulation)
        )

    def activation_bytes(self, length: int, number: int, device: str) -> int:
        shape = self._shape
        masks = 0 if not shape.dropout else 2 if device == "cuda" else 2 * number
        # A CPU copies the values out of their projection and the result back, and keeps one width less.
        token = shape.width * (masks - number * (device == "cpu")) + 4 * (shape.heads + 4)
        token += 4 * shape.width * bool(shape.mixing)
        if device == "cpu" and is_small_head(length, shape.width // shape.heads):
            # Queries, keys, values and the result are then in float32.
            token += 4 * shape.width * (4 - number)
        return (
            super().activation_bytes(length, number, device)
            + length * token
            + shape.width * (6 * number + 16)
        )

    def _tune_unit(self, unit: nn.Module, numerics: Numerics, recomputed: bool) -> None:
        """A block casts for itself, so that the residual stream stays in float32."""
        assert isinstance(unit, Block)
        unit.compiled, unit.recomputed = numerics.compile_blocks, recomputed

    def run_block(
        self, number: int, stream: Tensor, time: Tensor | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """The stream after one block. Unless the network is causal, `time` is a TimeEmbedding's output."""
        return self.blocks[number](stream, time, *self._rotation(stream, cache), cache)

    def _rotation(self, stream: Tensor, cache: KVCache | None) -> tuple[Tensor, Tensor]:
        start = cache.filled if cache else 0
        positions = torch.arange(start, start + stream.shape[1], device=stream.device, dtype=stream.dtype)
        turns = angles(positions, self._shape.width // self._shape.heads // 2)[:, None]
        return turns.cos(), turns.sin()

    def _logits(self, stream: Tensor, time: Tensor | None, caches: Sequence[KVCache] = ()) -> Logits:
        cos, sin = self._rotation(stream, caches[0] if caches else None)
        for number, block in enumerate(self.blocks):
            stream = block(stream, time, cos, sin, caches[number] if caches else None)
        return self.logits(stream, time)


class DiT(Transformer):
    vocab_embed: TokenEmbedding
    sigma_map: TimeEmbedding

    def __init__(self, shape: DiTShape, vocabulary: int) -> None:
        embedding, time = TokenEmbedding(vocabulary, shape.width), TimeEmbedding(shape.time_width)
        super().__init__(shape, vocabulary, causal=False, vocab_embed=embedding, sigma_map=time)

    def forward(self, tokens: Tensor | SoftTokens, alpha: Tensor) -> Logits:
        """Logits for the clean tokens, given noisy ones [rows, length] and each row's signal level."""
        stream = self.vocab_embed(tokens)
        return self._logits(stream, self.sigma_map(-alpha.log().to(stream.dtype)))


class CausalTransformer(Transformer):
    vocab_embed: TokenEmbedding

    def __init__(self, shape: DiTShape, vocabulary: int) -> None:
        super().__init__(shape, vocabulary, causal=True, vocab_embed=TokenEmbedding(vocabulary, shape.width))

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(length) for _ in self.blocks]

    def forward(self, tokens: Tensor, caches: Sequence[KVCache] = ()) -> Logits:
        """Logits for the token after each. With `caches`, the tokens follow those of earlier calls."""
        return self._logits(self.vocab_embed(tokens), None, caches)
