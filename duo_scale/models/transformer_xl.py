"""Transformer-XL (Dai et al., 2019): relative positions, and a memory of the segment before.

A block's memory is its own input for that segment, with no gradient. So a row's segments run side by side.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from duo_scale.models.dit import DiTShape
from duo_scale.models.head import Logits
from duo_scale.models.layers import KVCache, TokenEmbedding
from duo_scale.models.network import Network
from duo_scale.models.output_layer import OutputLayer


class TransformerXLBlock(nn.Module):
    """Relative attention over a segment and the one before it, and then an MLP."""

    def __init__(self, shape: DiTShape, segment: int) -> None:
        super().__init__()
        width = shape.width
        self.heads = shape.heads
        self.segment = segment
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(shape.dropout)
        self.query = nn.Linear(width, width, bias=False)
        self.distance = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        # It projects to pairs of a key and a value.
        self.pairs = nn.Linear(width, 2 * width, bias=False)
        # The paper's u and v are added to every query, for its scores by content and by distance.
        self.u = nn.Parameter(torch.zeros(width))
        self.v = nn.Parameter(torch.zeros(width))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))

    def forward(self, stream: Tensor, cache: KVCache | None = None) -> Tensor:
        """Returns what the block adds to the stream. A cache gets a prompt, and then one token a call."""
        normed = self.norm1(stream)
        query = self.query(normed)
        pairs = self.pairs(normed)
        if cache and cache.filled:
            attended = self._attend(query, self._remember(pairs, cache))
        else:
            if cache:
                self._remember(pairs, cache)
            memory = self.pairs(self.norm1(stream.detach())) if pairs.requires_grad else pairs
            attended = self._attend_in_segments(query, pairs, memory)
        attended = self.dropout(self.out(attended))
        return attended + self.dropout(self.mlp(self.norm2(stream + attended)))

    def _remember(self, pairs: Tensor, cache: KVCache) -> Tensor:
        """Adds `pairs` to the cache, and returns those of the newest segment and of the one before it."""
        cache.filled += pairs.shape[1]
        if cache.recent is not None:
            pairs = torch.cat([cache.recent, pairs], 1)
        in_newest_segment = (cache.filled - 1) % self.segment + 1
        cache.recent = pairs[:, -(self.segment + in_newest_segment) :]
        return cache.recent

    def _attend_in_segments(self, query: Tensor, pairs: Tensor, memory: Tensor) -> Tensor:
        rows, length, width = query.shape
        query, pairs, memory = map(self._split_into_segments, (query, pairs, memory))
        parts = [self._attend(query[:, 0], pairs[:, 0])]
        if length > self.segment:
            visible = torch.cat([memory[:, :-1], pairs[:, 1:]], 2)
            later_segments = self._attend(query[:, 1:].flatten(0, 1), visible.flatten(0, 1))
            parts.append(later_segments.reshape(rows, -1, width))
        return torch.cat(parts, 1)[:, :length]

    def _split_into_segments(self, vectors: Tensor) -> Tensor:
        padding = -vectors.shape[1] % self.segment
        return F.pad(vectors, (0, 0, 0, padding)).unflatten(1, (-1, self.segment))

    def _attend(self, query: Tensor, pairs: Tensor) -> Tensor:
        """Attends from the last positions of `pairs`, to which the queries belong, to all earlier ones."""
        positions = torch.arange(pairs.shape[1], device=query.device)
        half = query.shape[2] // 2
        angles = positions[:, None] * 10_000 ** (-torch.arange(half, device=query.device) / half)
        distances = self.distance(torch.cat([angles.sin(), angles.cos()], -1).to(query.dtype))
        by_content, by_distance = map(self._split_into_heads, (query + self.u, query + self.v))
        key, value = map(self._split_into_heads, pairs.chunk(2, -1))
        distance_key = self._split_into_heads(distances[None])
        gaps = positions[-query.shape[1] :, None] - positions
        scores = by_distance @ distance_key.mT * key.shape[3] ** -0.5
        bias = scores.gather(3, gaps.clamp(min=0).expand_as(scores)).masked_fill(gaps < 0, -torch.inf)
        return F.scaled_dot_product_attention(by_content, key, value, bias).transpose(1, 2).flatten(2)

    def _split_into_heads(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(2, (self.heads, -1)).transpose(1, 2)


class TransformerXLNetwork(Network):
    """A causal network in which each block reaches one segment further back."""

    def __init__(self, shape: DiTShape, vocabulary: int, segment: int) -> None:
        super().__init__()
        self._segment = segment
        self.embed = TokenEmbedding(vocabulary, shape.width)
        self.blocks = nn.ModuleList(TransformerXLBlock(shape, segment) for _ in range(shape.blocks))
        self.output_layer = OutputLayer(shape.width, vocabulary)

    def new_caches(self, length: int) -> list[KVCache]:
        return [KVCache(length) for _ in self.blocks]

    def forward(self, tokens: Tensor, caches: Sequence[KVCache] = ()) -> Logits:
        stream = self.embed(tokens) * self.width**0.5
        for number, block in enumerate(self.blocks):
            stream = stream + block(stream, caches[number] if caches else None)
        return self.logits(stream)

    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def flops(self, length: int) -> int:
        """Counts a pass as in training, where the memory has keys and values of its own."""
        return len(self.blocks) * length * self.width * (28 * self.width + 12 * self._segment)
