"""A network of Llama's shape: RMSNorm, SwiGLU, rotary positions and tied embeddings."""

import torch
import torch.nn.functional as F
from torch import nn

from duo_scale import ext


def rotate(vectors, positions):
    """Turns pairs of coordinates of [rows, heads, length, head width] by angles that grow with position."""
    first, second = vectors.chunk(2, -1)
    pairs = first.shape[-1]
    angles = positions[..., None, :, None] * 10_000 ** -(torch.arange(pairs, device=vectors.device) / pairs)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(vectors.dtype)


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, 1e-5)
        self.gate_and_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, stream, positions, mask, cache):
        """Returns what the block adds to the stream, which so stays in float32."""
        projected = self.qkv(self.attention_norm(stream))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query = rotate(query, positions)
        key = rotate(key, positions)
        if cache:
            mixed = cache.attend(query, key, value, mask, self.causal)
        else:
            is_causal = self.causal and mask is None
            mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
        attended = self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(stream + attended)).chunk(2, -1)
        return attended + self.down(F.silu(gate) * up)


class LlamaNetwork(ext.Network):
    context_fields = frozenset({"attention_mask", "positions", "caches"})

    def __init__(self, shape, vocabulary, causal):
        super().__init__()
        width = shape.width
        self.embed = ext.TokenEmbedding(vocabulary, width)
        self.time = None if causal else ext.TimeEmbedding(width)
        self.blocks = nn.ModuleList(LlamaBlock(width, shape.heads, causal) for _ in range(shape.blocks))
        self.output_layer = ext.OutputLayer(width, vocabulary, norm=nn.RMSNorm(width, 1e-5), bias=False)
        self.output_layer.linear.weight = self.embed.embedding

    def forward(self, tokens, alpha=None, depth=None, *, context=None):
        """With `depth`, an argument of this network's own, only that many blocks run."""
        context = context or ext.NetworkContext()
        stream = self.embed(tokens)
        if self.time:
            stream = stream + self.time(-alpha.log().float())[:, None]
        positions = context.positions
        if positions is None:
            positions = context.cached_tokens + torch.arange(stream.shape[1], device=stream.device)
        mask = None if context.attention_mask is None else context.attention_mask.unsqueeze(-3)
        for number, block in enumerate(list(self.blocks)[:depth]):
            cache = context.caches[number] if context.caches else None
            stream = stream + block(stream, positions, mask, cache)
        return self.logits(stream)

    def new_caches(self, length):
        return [ext.KVCache(length) for _ in self.blocks]

    def units(self):
        return list(self.blocks)

    def flops(self, length):
        attention = 2 * length * self.width * len(self.blocks)
        return 2 * length * (sum(weight.numel() for weight in self.matrices()) + attention)


@ext.register("llama")
class Llama(ext.Architecture):
    can_be_causal = True
    width: int = ext.setting(128, gt=0)
    blocks: int = ext.setting(4, gt=0)
    heads: int = ext.setting(4, gt=0)

    def __post_init__(self):
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")

    def build(self, vocabulary, causal):
        return LlamaNetwork(self, vocabulary, causal)
