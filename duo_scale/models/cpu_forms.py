"""Operations that torch does slowly on a CPU in bfloat16. Each equals torch's own on any other input."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def _is_cpu_bfloat16(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.bfloat16


def is_small_head(length: int, width: int) -> bool:
    """Says whether attention's backward pass is quicker in float32, as it can be by several times."""
    return length * width <= 2**12


def attention(query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None = None) -> Tensor:
    """Returns scaled dot-product attention. A `mask` takes the place of the causal rule."""
    dtype = query.dtype
    if query.is_cpu and query.requires_grad:
        is_small = _is_cpu_bfloat16(query) and is_small_head(*query.shape[-2:])
        # The backward kernel is also a quarter quicker on contiguous heads. A GPU's needs no copy.
        query, key, value = (
            (heads.float() if is_small else heads).contiguous() for heads in (query, key, value)
        )
    is_causal = causal and mask is None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal).to(dtype)


def dropout(values: Tensor, chance: float) -> Tensor:
    """Drops values with one random number for every four. The chance and scale are rounded to 16 bits."""
    if not (_is_cpu_bfloat16(values) and chance):
        return F.dropout(values, chance)
    dropped = min(round(chance * _LEVELS), _LEVELS - 1)
    bits = torch.randint(1 - 2**63, 2**63 - 1, (math.ceil(values.numel() / 4),))
    kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - _LEVELS // 2
    return (values.float() * kept * (_LEVELS / (_LEVELS - dropped))).to(values.dtype)


class Gelu(nn.Module):
    """GELU in its tanh form. (1 + tanh u)/2 is sigmoid(2u), which the compiler makes twice as quick."""

    def forward(self, values: Tensor) -> Tensor:
        if not (_is_cpu_bfloat16(values) and torch.compiler.is_compiling()):
            return F.gelu(values, approximate="tanh")
        x = values.float()
        return (x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))).to(values.dtype)
