"""The output layer, applied a chunk of tokens at a time so that no tokens × K tensor exists."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.runtime.compiler import compiled
from duo_scale.runtime.fusion import LossAndGradient, add_product, fused

# Tensor cores need aligned sizes, and K = 50258 is not one.
VOCABULARY_MULTIPLE = 128
# Logits held at once. Large enough for the products to run at full speed.
CHUNK_ELEMENTS = {"cpu": 2**25, "cuda": 2**28}

TokenLoss = Callable[..., Tensor]


def pad_vocabulary(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns padded copies, which stay valid after FSDP has freed the parameters that they came from."""
    padding = -len(bias) % VOCABULARY_MULTIPLE
    padded_weight = torch.cat([weight, weight.new_zeros(padding, weight.shape[1])])
    return padded_weight, torch.cat([bias, bias.new_zeros(padding)])


@dataclass(frozen=True)
class Logits:
    """Stands for hidden @ weightᵀ + bias, which is not multiplied out until a chunk of it is needed."""

    hidden: Tensor  # [rows, length, width]
    weight: Tensor  # [padded vocabulary, width]
    bias: Tensor
    vocabulary: int
    compile: bool = False
    # [rows, length]: where a loss counts. None for everywhere.
    scored: Tensor | None = None

    @property
    def tokens_per_chunk(self) -> int:
        fitting = max(1, CHUNK_ELEMENTS[self.hidden.device.type] // len(self.bias))
        return 1 << (fitting.bit_length() - 1)

    def without(self, token: int) -> Self:
        """Leaves no probability for `token`. Its logit stays finite, so that 0 times it is 0."""
        is_token = torch.arange(len(self.bias), device=self.bias.device) == token
        return replace(self, bias=self.bias.masked_fill(is_token, -1e6))

    def constant(self, values: Tensor) -> "Logits":
        """Puts `values` [K] at every position, for a loss in `row_losses` that needs a number per id."""
        ones = self.hidden.new_ones(*self.hidden.shape[:2], 1, dtype=values.dtype)
        return Logits(ones, *pad_vocabulary(values[:, None], torch.zeros_like(values)), len(values))

    def at(self, positions: Tensor | slice) -> Tensor:
        """Returns the logits [n, K] of some tokens, counted row after row."""
        return self._padded(positions)[:, : self.vocabulary]

    def _padded(self, positions: Tensor | slice) -> Tensor:
        return F.linear(self.hidden.flatten(0, 1)[positions], self.weight, self.bias)

    def row_losses(
        self, token_loss: TokenLoss, *arguments: "Tensor | Logits", row_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum of the rows' mean losses, and those means. Only the sum has a gradient.

        `token_loss` gets a chunk's logits and then the same tokens of each argument. An argument has one
        value a token or one a row, or is other Logits.
        """
        rows, length, _ = self.hidden.shape

        def per_token(values: Tensor) -> Tensor:
            return values.reshape(rows, -1).expand(rows, length).flatten().contiguous()

        flat = [other if isinstance(other, Logits) else per_token(other) for other in arguments]
        scored = 1 if self.scored is None else self.scored.flatten()
        weights = per_token(row_weights.double() / length) * scored
        has_gradient = any(tensor.requires_grad for tensor in (self.hidden, self.weight, self.bias))
        chunks = self._chunks(token_loss, flat, weights, torch.is_grad_enabled() and has_gradient)
        total, losses = _ChunkedLoss.apply(self.hidden.flatten(0, 1), self.weight, self.bias, chunks, weights)
        return total, (losses * scored).view(rows, length).mean(-1)

    def _chunks(
        self, token_loss: TokenLoss, arguments: "list[Tensor | Logits]", weights: Tensor, differentiate: bool
    ) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Yields each chunk's place, its losses, and their weighted sum's gradient by the padded logits."""
        apply = compiled(unpadded_loss, self.hidden.device.type) if self.compile else unpadded_loss
        for start in range(0, len(weights), self.tokens_per_chunk):
            span = slice(start, start + self.tokens_per_chunk)
            parts = [
                whole._padded(span) if isinstance(whole, Logits) else whole[span]
                for whole in (self, *arguments)
            ]
            if not differentiate:
                yield span, apply(token_loss, self.vocabulary, *parts), None
                continue
            tensors = [weights[span], *parts]
            step: LossAndGradient = functools.partial(by_autograd, apply, token_loss)
            if self.compile and self.hidden.is_cuda:
                plain = functools.partial(by_autograd, unpadded_loss, token_loss)
                step = fused(token_loss, plain, self.vocabulary, *tensors) or step
            yield span, *step(self.vocabulary, *tensors)


def unpadded_loss(token_loss: TokenLoss, vocabulary: int, *tensors: Tensor) -> Tensor:
    """Drops the padding from logits, and widens them to at least float32."""
    unpadded = [
        tensor[:, :vocabulary].to(torch.promote_types(tensor.dtype, torch.float32))
        if tensor.dim() == 2
        else tensor
        for tensor in tensors
    ]
    return token_loss(*unpadded).double()


def by_autograd(
    apply: TokenLoss, token_loss: TokenLoss, vocabulary: int, weights: Tensor, logits: Tensor, *others: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a chunk's losses, and the gradient of their weighted sum by its logits."""
    logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        losses = apply(token_loss, vocabulary, logits, *others)
    return losses.detach(), torch.autograd.grad(losses, logits, weights)[0]


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, and keeps only those of the three inputs."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        chunks: Iterator[tuple[slice, Tensor, Tensor | None]],
        token_weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty_like(token_weights)
        wide = torch.promote_types(weight.dtype, torch.float32)
        by_hidden: Tensor | None = None
        by_weight: Tensor | None = None
        by_bias: Tensor | None = None
        for span, chunk_losses, by_logits in chunks:
            losses[span] = chunk_losses
            if by_logits is None:
                continue
            if by_hidden is None or by_bias is None:
                by_hidden = torch.zeros_like(hidden, dtype=wide)
                by_bias = torch.zeros_like(bias, dtype=wide)
                # A frozen output layer needs no weight gradient, which is the largest of the three.
                by_weight = torch.zeros_like(weight, dtype=wide) if context.needs_input_grad[1] else None
            by_hidden[span] = by_logits @ weight
            if by_weight is not None:
                add_product(by_weight, by_logits.T, hidden[span])
            by_bias += by_logits.sum(0, dtype=wide)
        context.save_for_backward(by_hidden, by_weight, by_bias)
        context.mark_non_differentiable(losses)
        return (losses * token_weights).sum(), losses

    @staticmethod
    def backward(context: Any, by_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * by_total for saved in context.saved_tensors]
        return *gradients, None, None
