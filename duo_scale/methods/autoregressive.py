"""The exact likelihood of a left-to-right model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from duo_scale.config.components import register
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.models.network import Network
from duo_scale.sampling.autoregressive import LeftToRight

if TYPE_CHECKING:
    from duo_scale.config.recipe import Protocol


def predicted_tokens(length: int, protocol: Protocol) -> int:
    """Returns how many tokens a row's loss is divided by.

    A row's first token is given. `strict` counts it all the same, as the bounds of diffusion do.
    """
    return length - 1 if protocol == "paper" else length


class NextToken(Bound):
    """The cross-entropy of each token given those before it."""

    def __init__(self, protocol: Protocol = "paper") -> None:
        self._protocol = protocol

    def loss(self, model: Network, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, length = batch.tokens.shape
        has_next = torch.arange(length, device=batch.tokens.device) < length - 1
        scale = has_next.double().expand(rows, -1) * (length / predicted_tokens(length, self._protocol))
        if batch.given is not None:
            # A response's tokens are all predicted.
            scale = torch.where(batch.given[:, :1], has_next, scale)
        following = batch.tokens.roll(-1, 1)
        return model(batch.tokens).row_losses(cross_entropy, following, scale, row_weights=batch.weights)


@register("ar")
class Autoregressive(Method):
    """A left-to-right language model. Override `network` to bring another kind."""

    title = "Transformer"
    process = "autoregressive"
    sampler = LeftToRight

    def bound(self, protocol: Protocol) -> Bound:
        return NextToken(protocol)
