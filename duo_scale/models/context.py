"""What a network can be told beside its tokens and each row's α."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from duo_scale.errors import UserError
from duo_scale.models.layers import KVCache
from duo_scale.models.network import Network


@dataclass(frozen=True, kw_only=True)
class NetworkContext:
    """The keyword argument `context` of a network. A field that is left out changes nothing."""

    # [length, keys] or [rows, length, keys]: true where a token may attend to a key. The keys are the cached
    # tokens and then this call's. It replaces the network's own rule, causal or not.
    attention_mask: Tensor | None = None
    # [length] or [rows, length]: each token's position. By default they count on from the cached tokens.
    positions: Tensor | None = None
    # From the network's `new_caches`. This call's tokens attend to the cached ones, and are added to them.
    caches: Sequence[KVCache] = ()
    # [rows, length]: an α for each token, which replaces its row's.
    token_alpha: Tensor | None = None

    def __post_init__(self) -> None:
        # torch would add a mask of numbers to the scores, and so hide nothing.
        if self.attention_mask is not None and self.attention_mask.dtype != torch.bool:
            raise ValueError(f"attention_mask must hold truth values, not {self.attention_mask.dtype}")

    @property
    def cached_tokens(self) -> int:
        return self.caches[0].filled if self.caches else 0

    def check(self, network: Network, rows: int, length: int) -> None:
        """Raises ValueError for a field that the network does not honour, or that does not fit the tokens."""
        keys = self.cached_tokens + length
        allowed_shapes: dict[str, list[tuple[int, ...]]] = {
            "attention_mask": [(length, keys), (rows, length, keys)],
            "positions": [(length,), (rows, length)],
            "token_alpha": [(rows, length)],
        }
        given = [name for name in allowed_shapes if getattr(self, name) is not None]
        for name in given:
            shape = tuple(getattr(self, name).shape)
            if shape not in allowed_shapes[name]:
                allowed = " or ".join(map(str, allowed_shapes[name]))
                raise ValueError(f"the context's {name} has the shape {shape}, and must have {allowed}")
        if self.caches:
            given.append("caches")
        if lacking := _lacking(network, given):
            raise ValueError(f"this {type(network).__name__} does not honour the context's {lacking}")


CONTEXT_FIELDS = frozenset(field.name for field in fields(NetworkContext))


def require_context(network: Network, network_kind: str, needed: Collection[str], needed_by: str) -> None:
    """Refuses a network that lacks a field which `needed_by`, such as "the sampler psi", has asked for."""
    if not needed:
        return
    if isinstance(needed, str) or not CONTEXT_FIELDS.issuperset(needed):
        raise UserError(
            f"{needed_by} has needs_context = {needed!r}, which must be a tuple of names from "
            f"{', '.join(sorted(CONTEXT_FIELDS))}"
        )
    if lacking := _lacking(network, needed):
        raise UserError(
            f"{needed_by} needs a network that honours the context's {lacking}, and the network "
            f"{network_kind} does not. Change model.kind or the network's settings"
        )


def _lacking(network: Network, needed: Collection[str]) -> str:
    return " and ".join(sorted(set(needed).difference(network.context_fields)))
