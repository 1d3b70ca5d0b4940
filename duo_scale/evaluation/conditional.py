"""log p(response | prompt) for each of many items: exact for a causal model, and otherwise a bound."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from duo_scale.config.recipe import ItemScoring
from duo_scale.diffusion.categorical import cross_entropy
from duo_scale.diffusion.noise import Noise
from duo_scale.errors import NonFiniteError
from duo_scale.evaluation.bound import standard_error
from duo_scale.evaluation.items import Framing, Item, ItemRow, ResponseRows
from duo_scale.methods.base import Batch, Method
from duo_scale.methods.prompts import Prompted
from duo_scale.models.network import Network
from duo_scale.registry.results import ItemScore
from duo_scale.runtime.world import World
from duo_scale.sampling.base import FREE, SampleBatch
from duo_scale.sampling.draws import likeliest


class _RowScore(NamedTuple):
    log_likelihood: float
    stderr: float
    # Whether sampling at temperature 0 gives this response.
    is_greedy: bool


@dataclass(frozen=True)
class ItemScorer:
    """Scores items. A row's noise follows from the seed and its prompt, so a prompt's choices share it."""

    network: Network
    method: Method
    framing: Framing
    settings: ItemScoring
    rows_at_once: int
    world: World

    @torch.no_grad()
    def __call__(
        self, items: Sequence[Item], advance: Callable[[int, int], None] = lambda done, total: None
    ) -> list[list[ItemScore]]:
        layouts = [self.framing(item) for item in items]
        responses = itertools.chain.from_iterable(layouts)
        batches = self._batches([row for response in responses for row in response.rows])
        found: dict[ItemRow, _RowScore] = {}

        def work() -> Iterator[None]:
            for rows in batches[self.world.rank :: self.world.size]:
                scores = self._exact(rows) if self.method.is_causal else self._bounded(rows)
                found.update(zip(rows, scores, strict=True))
                yield

        self.world.in_step(work(), math.ceil(len(batches) / self.world.size), advance)
        everyone = {row: score for share in self.world.gather(found) for row, score in share.items()}
        return [[self._total(response, everyone) for response in layout] for layout in layouts]

    def _batches(self, rows: list[ItemRow]) -> list[list[ItemRow]]:
        """Groups the rows into batches of one length, as no attention mask hides padding.

        The longest come first, so that the watchdog learns how long a batch can take.
        """
        ordered = sorted(dict.fromkeys(rows), key=lambda row: -len(row.tokens))
        size = self.rows_at_once if self.method.is_causal else max(1, self.rows_at_once // 16)
        groups = [list(group) for _, group in itertools.groupby(ordered, lambda row: len(row.tokens))]
        return [group[start : start + size] for group in groups for start in range(0, len(group), size)]

    def _total(self, layout: ResponseRows, found: dict[ItemRow, _RowScore]) -> ItemScore:
        parts = [found[row] for row in layout.rows]
        total = sum(part.log_likelihood for part in parts)
        if not math.isfinite(total):
            raise NonFiniteError("a score is not finite; try an earlier checkpoint")
        return ItemScore(
            log_likelihood=total,
            stderr=math.hypot(*(part.stderr for part in parts)),
            tokens=layout.tokens,
            tokens_cut=layout.tokens_cut,
            is_greedy=all(part.is_greedy for part in parts) if self.settings.greedy_steps else None,
        )

    def _tensors(self, rows: list[ItemRow]) -> tuple[Tensor, Tensor]:
        """Returns the rows' tokens, and the same with FREE in place of each response."""
        gapped = [(*row.before, *[FREE] * len(row.response), *row.after) for row in rows]
        device = self.world.device
        return torch.tensor([row.tokens for row in rows], device=device), torch.tensor(gapped, device=device)

    def _exact(self, rows: list[ItemRow]) -> Iterator[_RowScore]:
        tokens, gapped = self._tensors(rows)
        logits = self.network(tokens[:, :-1])
        following = tokens[:, 1:]
        is_scored = gapped[:, 1:] == FREE
        weights = torch.ones(len(rows), device=tokens.device)
        losses = logits.row_losses(cross_entropy, following, is_scored.double(), row_weights=weights)[1]
        guessed = likeliest(logits) if self.settings.greedy_steps else following
        hits = ((guessed == following) | ~is_scored).all(1)
        for loss, hit in zip(losses.tolist(), hits.tolist(), strict=True):
            yield _RowScore(-loss * following.shape[1], 0.0, hit)

    def _bounded(self, rows: list[ItemRow]) -> Iterator[_RowScore]:
        tokens, gapped = self._tensors(rows)
        draws = self.settings.draws
        bound = self.method.bound("strict")
        # Halved, to leave room for the draw's number.
        keys = tokens.new_tensor([row.key // 2 for row in rows])
        parts = []
        for chunk in torch.arange(len(rows) * draws, device=tokens.device).split(self.rows_at_once):
            at = chunk // draws
            draw = chunk % draws
            noise = Noise.for_rows(keys[at] + draw, self.settings.seed, "item")
            time = noise.stratified(draw, draws)
            batch = Batch(tokens[at], time, noise, torch.ones_like(time), given=gapped[at] != FREE)
            parts.append(Prompted(bound).loss(self.network, batch)[1] * tokens.shape[1])
        hits = self._are_greedy(tokens, gapped, keys)
        for row, by_time, hit in zip(rows, torch.cat(parts).view(-1, draws).cpu(), hits, strict=True):
            count = len(row.response)
            stderr = count * standard_error(by_time / count, bound, count * draws)
            yield _RowScore(-float(by_time.mean()), stderr, hit)

    def _are_greedy(self, tokens: Tensor, gapped: Tensor, keys: Tensor) -> list[bool]:
        """Says of each row whether sampling at temperature 0 fills its gap with the response."""
        steps = self.settings.greedy_steps
        if not steps:
            return [False] * len(tokens)
        method = self.method
        given = tuple(map(tuple, gapped.tolist()))
        seed = self.settings.seed
        levels = method.sampling_levels(steps)
        batch = SampleBatch(keys, tokens.shape[1], method.vocabulary, levels, given, seed, temperature=0)
        (last,) = deque(method.row_sampler().sample(self.network, batch), maxlen=1)
        return (batch.impose(last) == tokens).all(1).tolist()
