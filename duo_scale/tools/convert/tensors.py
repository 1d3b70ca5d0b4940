"""A network's sizes from its tensors, and its tensors checked against those sizes."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from duo_scale.config.choice import NetworkChoice
from duo_scale.errors import UserError
from duo_scale.models.dit import DiTShape
from duo_scale.tools.convert.layout import (
    EMBEDDING,
    ROTARY,
    StatedSettings,
    Weights,
    prefix_of,
    rotary_frequencies,
    uncompiled,
)

log = logging.getLogger(__name__)

_TIME = "sigma_map.mlp.0.weight"
_NAMES_SHOWN = 4
# bfloat16 rounds by up to 2⁻⁸.
_ROTARY_TOLERANCE = 0.01

Shapes = dict[str, torch.Size]


class StoredTensors:
    """The tensors of one model's files. Messages use the stored names, less what torch.compile added."""

    def __init__(self, stored: Weights, source: str, prefix: str | None = None) -> None:
        self._stored: Weights = {}
        self._source = source
        for name, tensor in stored.items():
            # Code that keeps a network beside its compiled form saves each tensor twice.
            kept = self._stored.setdefault(uncompiled(name), tensor)
            if kept is not tensor and not torch.equal(kept, tensor):
                raise self._error(f"{uncompiled(name)} is there both compiled and not, and the two differ")
        self._prefix = prefix or prefix_of(self._stored)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._source}: {problem}")

    def _size(self, name: str, dimensions: int, axis: int = 0) -> int | None:
        """Returns a tensor's size along one axis, or None if there is no such tensor."""
        if (tensor := self._stored.get(self._prefix + name)) is None:
            return None
        if tensor.dim() != dimensions or not tensor.numel():
            raise self._error(f"{self._prefix}{name} cannot have the shape {list(tensor.shape)}")
        return tensor.shape[axis]

    def vocabulary(self) -> int:
        if (size := self._size(EMBEDDING, 2)) is None:
            raise self._error(f"{self._prefix}{EMBEDDING} is missing; only the authors' DiT can be imported")
        return size

    def network(self, stated: StatedSettings, heads: int | None) -> NetworkChoice:
        """Returns the network's sizes, from the shapes of its tensors and what is stated beside them."""
        width = self._size(EMBEDDING, 2, axis=1) or 0
        numbered = [re.match(rf"{re.escape(self._prefix)}blocks\.([0-9]+)\.", name) for name in self._stored]
        # The stated number comes first, as shapes cannot show that the last block is lost.
        blocks = stated.n_blocks or len({match[1] for match in numbered if match}) or 1
        if blocks > len(self._stored):
            raise self._error(f"n_blocks is {blocks}, but there are only {len(self._stored)} tensors")
        sizes: dict[str, Any] = {
            "width": width,
            "blocks": blocks,
            "heads": self._heads(width, heads, stated.n_heads),
            "time_width": self._size(_TIME, 2),
            "dropout": stated.dropout,
        }
        return NetworkChoice(**{key: size for key, size in sizes.items() if size is not None})

    def _heads(self, width: int, asked: int | None, stated: int | None) -> int:
        rotary = self._prefix + ROTARY
        if (pairs := self._size(ROTARY, 1)) is None:
            if heads := asked or stated:
                return heads
            raise self._error(f"{rotary} is missing and nothing else gives the number of heads; add --heads")
        heads, rest = divmod(width, 2 * pairs)
        if rest:
            raise self._error(
                f"{rotary} has {pairs} values, at odds with the width {width} of {self._prefix}{EMBEDDING}"
            )
        if asked not in (None, heads):
            raise self._error(f"--heads is {asked}, but the shape of {rotary} shows {heads}")
        if stated not in (None, heads):
            log.warning(
                "%s states %d heads; taking the %d that %s shows.", self._source, stated, heads, rotary
            )
        return heads

    def named(self, expected: Shapes, network: DiTShape | None, title: str) -> Weights:
        """Returns the tensors under our names, after checking that they are exactly the expected ones.

        `network` is None for a plug-in's model.
        """
        wanted = {self._prefix + name for name in expected}
        rotary = self._prefix + ROTARY
        faults = {
            "missing": sorted(wanted - self._stored.keys()),
            "unexpected": sorted(self._stored.keys() - wanted - {rotary}),
        }
        if problems := [f"{fault}: {_listing(names)}" for fault, names in faults.items() if names]:
            subject = f"{title} with {network.blocks} blocks" if network else title
            raise self._error(f"its tensors are not those of {subject}; {'; '.join(problems)}")
        if network and rotary in self._stored:
            ours = rotary_frequencies(network)
            theirs = self._checked(rotary, self._stored[rotary], ours.shape)
            if not torch.allclose(theirs, ours, rtol=_ROTARY_TOLERANCE):
                raise self._error(f"{rotary} is not the rotary embedding of base 10000 that the network uses")
        return {
            name: self._checked(self._prefix + name, self._stored[self._prefix + name], shape)
            for name, shape in expected.items()
        }

    def in_order(self, averages: Sequence[Tensor], expected: Shapes) -> Weights:
        """Gives Lightning's moving averages the names of the parameters whose order they follow."""
        if len(averages) != len(expected):
            raise self._error(
                f"ema.shadow_params has {len(averages)} tensors for the network's {len(expected)}; "
                "--no-ema takes the raw weights"
            )
        return {
            name: self._checked(f"ema.shadow_params[{index}] ({self._prefix}{name})", averages[index], shape)
            for index, (name, shape) in enumerate(expected.items())
        }

    def _checked(self, label: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        """Returns the tensor in float32, after checking its shape, its type and that it is finite."""
        if tensor.shape != shape:
            raise self._error(
                f"{label} has the shape {list(tensor.shape)}, not {list(shape)} "
                f"(sizes are read from {self._prefix}{EMBEDDING} and {self._prefix}{_TIME})"
            )
        # Narrower numbers are quantised, and mean nothing without their scales.
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise self._error(f"{label} holds {tensor.dtype}; weights must be floats of 16 bits or more")
        tensor = tensor.float().contiguous()
        if not tensor.isfinite().all():
            raise self._error(f"{label} holds NaN or infinite values")
        return tensor


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
