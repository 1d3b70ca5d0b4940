"""Random numbers as a pure function of (seed, purpose, step, row).

A row's noise is the same whichever worker, micro-batch or device it lands on, and there is no generator
state to save. torch's generators cannot be addressed by row, so this is SplitMix64 used as a counter-based
generator.
"""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor


def _signed(value: int) -> int:
    """Returns the int64 that has the same bits as an unsigned 64-bit `value`."""
    return (value + 2**63) % 2**64 - 2**63


_STRIDE = _signed(0x9E3779B97F4A7C15)
_MULTIPLIERS = _signed(0xBF58476D1CE4E5B9), _signed(0x94D049BB133111EB)


def _shift_right(bits: Tensor, by: int) -> Tensor:
    """Shifts zeros in, where `>>` on a signed integer would repeat the sign."""
    return (bits >> by) & ((1 << (64 - by)) - 1)


def splitmix(state: Tensor | int, counter: Tensor) -> Tensor:
    """Returns output number `counter` of SplitMix64 seeded with `state`, in wrapping int64 arithmetic."""
    bits = state + (counter + 1) * _STRIDE
    bits = (bits ^ _shift_right(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shift_right(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shift_right(bits, 31)


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


@dataclass(frozen=True)
class Noise:
    """One independent stream of random numbers for each row and label."""

    keys: Tensor  # [rows]

    @classmethod
    def for_rows(cls, rows: Tensor, *context: int | str) -> "Noise":
        """Returns the noise of these row numbers, under a `context` such as a seed, purpose and step."""
        return cls(splitmix(derive_seed(*context), rows))

    def seeds(self, label: str) -> Tensor:
        """Returns each row's seed for the stream called `label`."""
        return self.keys ^ derive_seed(label)

    def branch(self, label: str) -> "Noise":
        """Returns noise for the same rows that shares no stream with this one."""
        return Noise(splitmix(self.seeds(label), torch.zeros_like(self.keys)))

    def uniform(self, label: str, *shape: int) -> Tensor:
        """Draws [rows, *shape] numbers in float64, strictly between 0 and 1."""
        counter = torch.arange(math.prod(shape), device=self.keys.device)
        mantissa = _shift_right(splitmix(self.seeds(label)[:, None], counter), 12)
        return ((mantissa.double() + 0.5) * 2.0**-52).view(len(self.keys), *shape)

    def normal(self, label: str, *shape: int) -> Tensor:
        return torch.special.ndtri(self.uniform(label, *shape))

    def integers(self, label: str, below: int | Tensor, *shape: int) -> Tensor:
        return (self.uniform(label, *shape) * below).long()

    def stratified(self, strata: Tensor, count: int) -> Tensor:
        """Draws a time for each row: stratum i of n gets (i + U)/n."""
        return (strata + self.uniform("time")) / count
