"""The parts that every network is made of. A causal network's have no time input."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from duo_scale.models.cpu_forms import Gelu, attention, dropout
from duo_scale.runtime.compiler import compiled

TIME_FEATURES = 256
_FREQUENCY_BASE = 10_000.0
# All attention kernels but cuDNN's, which makes a new plan for each length.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SoftTokens(Protocol):
    """A distribution over the vocabulary at each position."""

    def embed(self, table: Tensor) -> Tensor: ...


def angles(positions: Tensor, count: int) -> Tensor:
    """Returns `count` sinusoidal angles for each position, in a new last dimension."""
    exponents = torch.arange(count, device=positions.device, dtype=positions.dtype) / count
    return positions[..., None] * _FREQUENCY_BASE**-exponents


def zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class TokenEmbedding(nn.Module):
    """Embeds token ids, and also the soft tokens of Duo's curriculum."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(vocabulary, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, tokens: Tensor | SoftTokens) -> Tensor:
        if isinstance(tokens, Tensor):
            return F.embedding(tokens, self.embedding)
        return tokens.embed(self.embedding)


class TimeEmbedding(nn.Module):
    """Embeds a time for each row, or for each token, through sinusoidal features and an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor) -> Tensor:
        features = angles(time, TIME_FEATURES // 2)
        return F.silu(self.mlp(torch.cat([features.cos(), features.sin()], -1)))


class Norm(nn.Module):
    """A layer norm with no bias, which a shift and a scale from the time may modulate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, stream: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        normed = F.layer_norm(stream, stream.shape[-1:])
        if shift is None or scale is None:
            return (normed * self.weight).to(self.weight.dtype)
        return torch.addcmul(shift, normed, self.weight * (1 + scale.to(stream.dtype))).to(self.weight.dtype)


class KVCache:
    """One block's keys and values for the tokens that it has seen, with room for `length`."""

    def __init__(self, length: int) -> None:
        self.filled = 0
        self._length = length
        self._keys_and_values: Tensor | None = None
        # Whatever else the block keeps of the last few tokens, such as its input for local mixing.
        self.recent: Tensor | None = None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        causal: bool = True,
        scale: float | None = None,
    ) -> Tensor:
        """Adds the new keys and values, and attends to all that are cached.

        The three are [rows, heads, new tokens, head width]. A `mask` takes the place of the causal rule.
        Groups of the query's heads may share their keys and values.
        """
        rows, heads, new_tokens, head_width = key.shape
        start = self.filled
        if start + new_tokens > self._length:
            raise ValueError(f"the cache has room for {self._length} tokens, not {start + new_tokens}")
        if self._keys_and_values is None:
            self._keys_and_values = key.new_empty(2, rows, heads, self._length, head_width)
        self.filled += new_tokens
        keys, values = self._keys_and_values[:, :, :, : self.filled]
        keys[:, :, start:] = key
        values[:, :, start:] = value

        is_causal = causal and mask is None
        if is_causal and start and new_tokens > 1:
            # torch's own causal mask would line the first query up with the first cached key.
            mask = key.new_ones(new_tokens, self.filled, dtype=torch.bool).tril(start)
        with sdpa_kernel(_ANY_LENGTH):
            return F.scaled_dot_product_attention(
                query,
                keys,
                values,
                mask,
                is_causal=is_causal and not start,
                scale=scale,
                enable_gqa=query.shape[1] != heads,
            )

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens, as a block-wise sampler does with its noisy block."""
        if self.recent is not None:
            raise ValueError("this cache cannot be truncated, as its block keeps more than keys and values")
        if not 0 <= length <= self.filled:
            raise ValueError(f"a cache of {self.filled} tokens cannot be truncated to {length}")
        self.filled = length


class LocalMixing(nn.Module):
    """Adds a depthwise convolution of the stream to it, like Allen-Zhu's Canon layers.

    In uniform diffusion the best guess at a token depends only on the other tokens. Without this, a network
    stays at the unigram level until its attention has found the neighbours.
    """

    def __init__(self, width: int, taps: int, causal: bool, gain: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, taps) * (gain / taps) ** 0.5)
        self._padding = (taps - 1, 0) if causal else (taps // 2, taps // 2)

    def forward(self, stream: Tensor, cache: KVCache | None = None) -> Tensor:
        if cache and cache.recent is not None:
            padded = torch.cat([cache.recent, stream], 1)
        else:
            padded = F.pad(stream, (0, 0, *self._padding))
        if cache:
            cache.recent = padded[:, stream.shape[1] :]
        # As an image with its channels last, the stream needs no transposed copy.
        image = padded[:, :, None].permute(0, 3, 1, 2)
        kernel = self.weight[:, None, :, None]
        return stream + F.conv2d(image, kernel.to(stream.dtype), groups=len(kernel))[..., 0].mT


class DiTBlock(nn.Module):
    """Attention with rotary positions, and an MLP. With a `time_width`, the time modulates both (adaLN)."""

    def __init__(
        self,
        width: int,
        heads: int,
        time_width: int,
        dropout: float,
        causal: bool,
        mixing: LocalMixing | None,
    ) -> None:
        super().__init__()
        self.mixing = mixing
        self.heads = heads
        self.dropout = dropout
        self.causal = causal
        self.compiled = False
        self.recomputed = False
        self.norm1 = Norm(width)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.norm2 = Norm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), Gelu(), nn.Linear(4 * width, width))
        if time_width:
            self.adaLN_modulation = zeroed(nn.Linear(time_width, 6 * width))

    def forward(
        self,
        stream: Tensor,
        time: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Returns the new stream. `time` is [rows, time width], or [rows, length, time width]."""
        if cache:
            # A cache's length changes with every token, and each length would be compiled anew.
            return self._transform(stream, time, cos, sin, cache, mask)
        transform = (
            compiled(DiTBlock._transform, stream.device.type) if self.compiled else DiTBlock._transform
        )
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(transform, self, stream, time, cos, sin, None, mask, use_reentrant=False)
        return transform(self, stream, time, cos, sin, None, mask)

    def _transform(
        self,
        stream: Tensor,
        time: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        cache: KVCache | None,
        mask: Tensor | None,
    ) -> Tensor:
        if self.mixing:
            stream = self.mixing(stream, cache)
        shift1, scale1, gate1, shift2, scale2, gate2 = self._modulation(time)
        attended = self._attend(self.norm1(stream, shift1, scale1), cos, sin, cache, mask)
        stream = self._add_branch(stream, gate1, attended)
        return self._add_branch(stream, gate2, self.mlp(self.norm2(stream, shift2, scale2)))

    def _modulation(self, time: Tensor | None) -> tuple[Tensor | None, ...]:
        """Returns the shift, scale and gate of attention, and then those of the MLP."""
        if time is None:
            return (None,) * 6
        modulation = self.adaLN_modulation(time.to(self.adaLN_modulation.weight.dtype))
        if time.dim() == 2:
            modulation = modulation[:, None]
        return modulation.chunk(6, -1)

    def _add_branch(self, stream: Tensor, gate: Tensor | None, branch: Tensor) -> Tensor:
        if self.training:
            branch = dropout(branch, self.dropout)
        return stream + branch if gate is None else torch.addcmul(stream, gate, branch)

    def _attend(
        self, normed: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None, mask: Tensor | None
    ) -> Tensor:
        def rotate(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(vectors.dtype)

        query, key, value = self.attn_qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (heads.transpose(1, 2) for heads in (rotate(query), rotate(key), value))
        if cache:
            attended = cache.attend(query, key, value, mask, self.causal)
        else:
            attended = attention(query, key, value, self.causal, mask)
        return self.attn_out(attended.transpose(1, 2).flatten(2))
