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
    exponents = torch.arange(count, device=positions.device, dtype=positions.dtype) / count
    return positions[:, None] * _FREQUENCY_BASE**-exponents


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
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor) -> Tensor:
        features = angles(time, TIME_FEATURES // 2)
        return F.silu(self.mlp(torch.cat([features.cos(), features.sin()], -1)))


class Norm(nn.Module):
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
        self._pairs: Tensor | None = None
        # Whatever else the block keeps of the last few tokens, such as its input for local mixing.
        self.recent: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._pairs is None:
            self._pairs = key.new_empty(2, *key.shape[:2], self._length, key.shape[3])
        start, self.filled = self.filled, self.filled + key.shape[2]
        keys, values = self._pairs[:, :, :, : self.filled]
        keys[:, :, start:], values[:, :, start:] = key, value
        seen = None
        if start and key.shape[2] > 1:
            seen = key.new_ones(key.shape[2], self.filled, dtype=torch.bool).tril(start)
        with sdpa_kernel(_ANY_LENGTH):
            return F.scaled_dot_product_attention(query, keys, values, seen, is_causal=start == 0)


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
        image, kernel = padded[:, :, None].permute(0, 3, 1, 2), self.weight[:, None, :, None]
        return stream + F.conv2d(image, kernel.to(stream.dtype), groups=len(kernel))[..., 0].mT


class Block(nn.Module):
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
        self.heads, self.dropout, self.causal = heads, dropout, causal
        self.compiled = self.recomputed = False
        self.norm1 = Norm(width)
        self.attn_qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.norm2 = Norm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), Gelu(), nn.Linear(4 * width, width))
        if time_width:
            self.adaLN_modulation = zeroed(nn.Linear(time_width, 6 * width))

    def forward(
        self, stream: Tensor, time: Tensor | None, cos: Tensor, sin: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        if cache:
            # Its length changes with every token, and each would be compiled anew.
            return self._transform(stream, time, cos, sin, cache)
        transform = compiled(Block._transform, stream.device.type) if self.compiled else Block._transform
        if self.recomputed and torch.is_grad_enabled():
            return checkpoint(transform, self, stream, time, cos, sin, use_reentrant=False)
        return transform(self, stream, time, cos, sin)

    def _transform(
        self, stream: Tensor, time: Tensor | None, cos: Tensor, sin: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        if self.mixing:
            stream = self.mixing(stream, cache)
        shift1 = scale1 = gate1 = shift2 = scale2 = gate2 = None
        if time is not None:
            modulation = self.adaLN_modulation(time.to(self.adaLN_modulation.weight.dtype))
            shift1, scale1, gate1, shift2, scale2, gate2 = modulation[:, None].chunk(6, -1)
        stream = self._add(stream, gate1, self._attend(self.norm1(stream, shift1, scale1), cos, sin, cache))
        return self._add(stream, gate2, self.mlp(self.norm2(stream, shift2, scale2)))

    def _add(self, stream: Tensor, gate: Tensor | None, branch: Tensor) -> Tensor:
        branch = dropout(branch, self.dropout) if self.training else branch
        return stream + branch if gate is None else torch.addcmul(stream, gate, branch)

    def _attend(self, normed: Tensor, cos: Tensor, sin: Tensor, cache: KVCache | None) -> Tensor:
        def rotate(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(vectors.dtype)

        query, key, value = self.attn_qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (each.transpose(1, 2) for each in (rotate(query), rotate(key), value))
        attended = cache.attend(query, key, value) if cache else attention(query, key, value, self.causal)
        return self.attn_out(attended.transpose(1, 2).flatten(2))
