"""The matrix products of one row's forward pass. A backward pass costs twice as much."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duo_scale.config.method import Network


def of_blocks(shape: Network, length: int, causal: bool = False) -> int:
    """The linear layers, attention and the modulation."""
    attention, modulation = (2 * length, 0) if causal else (4 * length, 12 * shape.time_width)
    return shape.blocks * shape.width * (length * (24 * shape.width + attention) + modulation)


def of_head(shape: Network, length: int, vocabulary: int) -> int:
    return 2 * length * shape.width * vocabulary


def of_step(
    shape: Network, length: int, vocabulary: int, causal: bool = False, teacher_calls: int = 0
) -> int:
    """What a row of a training step cannot do without. A teacher's logits are made once."""
    blocks, head = of_blocks(shape, length, causal), of_head(shape, length, vocabulary)
    return (3 + teacher_calls) * blocks + (3 + bool(teacher_calls)) * head
