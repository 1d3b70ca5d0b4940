"""Fused GPU kernels for losses. Each is checked against its plain form before a run relies on it."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from duo_scale.runtime.fallbacks import report_fallback

F = TypeVar("F", bound=Callable[..., Tensor])

# Takes K, a chunk's token weights, its padded logits and the loss's other arguments. Returns the tokens'
# losses and the gradient of their weighted sum.
LossAndGradient = Callable[..., tuple[Tensor, Tensor]]

_KERNELS: dict[Callable[..., Tensor], tuple[str, dict[str, bool]]] = {}
_HAS_PASSED: dict[tuple[object, ...], bool] = {}
BLOCK = 4096
WARPS = 8
_TOKENS_CHECKED = 32


def fused_as(kernel: str, **constants: bool) -> Callable[[F], F]:
    """Names the Triton kernel, as MODULE:NAME, that gives this loss together with its gradient."""

    def mark(loss: F) -> F:
        _KERNELS[loss] = kernel, constants
        return loss

    return mark


def launch(
    loss: Callable[..., Tensor], vocabulary: int, weights: Tensor, logits: Tensor, *arguments: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the loss's kernel. The gradient takes the place of the logits."""
    name, constants = _KERNELS[loss]
    losses = torch.empty_like(weights)
    width = logits.shape[1]
    sizes = {"K": vocabulary, "WIDTH": width, "BLOCK": min(BLOCK, 1 << (width - 1).bit_length())}
    kernel = pkgutil.resolve_name(name)[(len(logits),)]
    kernel(logits, *arguments, weights, losses, **sizes, **constants, num_warps=WARPS)
    return losses, logits


def fused(
    loss: Callable[..., Tensor], plain: LossAndGradient, vocabulary: int, *tensors: Tensor
) -> LossAndGradient | None:
    """Returns the loss's kernel, if it has one that agrees with `plain` on tensors like these."""
    if loss not in _KERNELS:
        return None
    kernel = functools.partial(launch, loss)
    case = (loss, vocabulary, *(tensor.dtype for tensor in tensors))
    if case not in _HAS_PASSED:
        _HAS_PASSED[case] = _passes(
            f"the fused {loss.__name__}", _compare, kernel, plain, vocabulary, tensors
        )
    return kernel if _HAS_PASSED[case] else None


def _passes(what: str, check: Callable[..., None], *arguments: Any) -> bool:
    """Runs a check and says whether it passed. A failure is reported as a fall-back."""
    try:
        check(*arguments)
    except torch.OutOfMemoryError:
        raise
    # Triton, its compiler and the driver each fail in ways of their own.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        report_fallback(f"without {what}", f"it failed its check ({cause})")
        return False
    return True


def _compare(
    kernel: LossAndGradient, plain: LossAndGradient, vocabulary: int, tensors: tuple[Tensor, ...]
) -> None:
    """Raises unless the kernel gives the plain form's loss and gradient on a few tokens.

    A new network's logits are all zero and would hide most faults, so random ones stand in.
    """
    device = tensors[0].device
    stride = max(1, len(tensors[0]) // _TOKENS_CHECKED)
    generator = torch.Generator(device).manual_seed(0)
    weights, *others = (tensor[::stride].contiguous() for tensor in tensors)
    inputs = [torch.ones_like(weights)] + [
        torch.empty_like(tensor).normal_(0, 3, generator=generator) if tensor.dim() == 2 else tensor
        for tensor in others
    ]
    expected = plain(vocabulary, *inputs)
    found = kernel(vocabulary, *inputs)
    for name, wanted, given in zip(("loss", "gradient"), expected, found, strict=True):
        tolerance = max(1e-3, 2 * torch.finfo(given.dtype).eps)
        if not (given.double() - wanted).norm() <= tolerance * wanted.double().norm():
            raise ArithmeticError(f"its {name} differs from the plain form's")


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total` in place, in one kernel where torch can, even if `total` is wider."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and _can_widen(total.device, left.dtype):
        torch.addmm(total, left, right, total.dtype, out=total)
    else:
        total += left @ right


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether a matmul in this dtype can accumulate into float32 on this device."""

    def check() -> None:
        total = torch.full((16, 16), 0.001, device=device)
        ones = torch.ones(16, 16, device=device, dtype=dtype)
        torch.addmm(total, ones.T, ones, total.dtype, out=total)
        torch.testing.assert_close(total, torch.full_like(total, 16.001))

    return _passes("the widening matmul", check)
