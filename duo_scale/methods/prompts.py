"""Prompts and responses, for any method: its network is shown the prompt clean, and scored on the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from duo_scale.methods.base import Batch, Method, Objective
from duo_scale.methods.blocks import BlockNetwork, row_means, split_into_blocks
from duo_scale.models.head import Logits
from duo_scale.models.layers import SoftTokens


def unmark(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Turns rows whose prompts are marked by their complement into a Batch's `tokens` and `given`."""
    return torch.where(rows < 0, ~rows, rows), rows < 0


@dataclass(frozen=True)
class _CleanPrompt:
    """Soft tokens in which the prompt is embedded as the clean tokens that it is."""

    noisy: SoftTokens
    clean: Tensor
    given: Tensor

    def embed(self, table: Tensor) -> Tensor:
        return torch.where(self.given[..., None], F.embedding(self.clean, table), self.noisy.embed(table))


class PromptedNetwork:
    """Stands in for a network while an objective works on rows that have prompts."""

    def __init__(self, network: Any, clean: Tensor, given: Tensor) -> None:
        self._network = network
        self._clean = clean
        self._given = given

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, tokens: Tensor | SoftTokens, *arguments: Any, **options: Any) -> Logits:
        clean = self._clean
        given = self._given
        if getattr(self._network, "is_causal", False):
            # A position predicts the next token. A left-to-right model stops at EOS, and needs no padding.
            has_ended = given[:, :1] & ~given & (clean == clean[:, -1:])
            scored = ~given.roll(-1, 1) & ~has_ended
        else:
            scored = ~given
            if isinstance(tokens, Tensor):
                tokens = torch.where(given, clean, tokens)
            else:
                tokens = _CleanPrompt(tokens, clean, given)
        logits = self._network(tokens, *arguments, **options)
        # Nothing trains the other positions, so their losses could overflow before they are dropped.
        return replace(logits, hidden=logits.hidden * scored[..., None], scored=scored)


def with_prompts(network: Any, batch: Batch) -> Any:
    """Returns the network as an objective should call it on this batch."""
    return network if batch.given is None else PromptedNetwork(network, batch.tokens, batch.given)


def conditioned(networks: Sequence[Any], batch: Batch) -> tuple[list[Any], Batch]:
    """Returns networks of one method, and the batch, as an objective should get them.

    Each network is shown the prompts clean and, if it works in blocks, the blocks before the one it denoises.
    """
    if layout := getattr(networks[0], "block_layout", None):
        networks = [BlockNetwork(network, batch.tokens) for network in networks]
        batch = split_into_blocks(batch, layout)
    return [with_prompts(network, batch) for network in networks], batch


def without_some_prompts(batch: Batch, method: Method) -> Batch:
    """Drops the method's share of the prompts: EOS takes the place of all their tokens but the row's BOS."""
    if batch.given is None or not method.dropped_prompt_share:
        return batch
    is_dropped = batch.given & (batch.noise.uniform("drop prompt", 1) < method.dropped_prompt_share)
    is_dropped[:, 0] = False
    return replace(batch, tokens=batch.tokens.masked_fill(is_dropped, method.vocabulary.eos))


@dataclass(frozen=True)
class Prompted(Objective):
    """Runs an objective that knows nothing of prompts or blocks on rows that may have them."""

    objective: Objective

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        # A method's own loss is what it trains on. Its bounds keep every prompt.
        if isinstance(self.objective, Method):
            batch = without_some_prompts(batch, self.objective)
        (network,), seen = conditioned([model], batch)
        total, means = self.objective.loss(network, seen)
        return total, means if seen is batch else row_means(means, batch, model.block_layout)

    def describe(self, step: int) -> dict[str, float]:
        return self.objective.describe(step)
