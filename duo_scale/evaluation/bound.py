"""Monte Carlo estimates of a likelihood bound, with their standard error."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from duo_scale.config.recipe import Scoring
from duo_scale.data.order import permutation
from duo_scale.diffusion.noise import Noise
from duo_scale.objectives.base import Batch, Objective
from duo_scale.runtime.world import World

_READS_AHEAD = 4


class Rows(Protocol):
    rows: int
    length: int

    def read(self, start: int, stop: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Score:
    """A bound on the negative log-likelihood, in nats a token."""

    nll: float
    stderr: float
    tokens: int

    @property
    def ppl(self) -> float:
        return perplexity(self.nll)


def perplexity(nll: float) -> float:
    # A diverged network can pass the largest float.
    return math.exp(min(nll, 700))


def rows_scored(data: Rows, settings: Scoring) -> int:
    return min(data.rows, settings.rows or data.rows)


@torch.no_grad()
def estimate_bound(
    model: object,
    bound: Objective,
    data: Rows,
    settings: Scoring,
    rows_at_once: int,
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    """Each draw of each row has its own stratum of time, and noise that no worker count changes."""
    rows = rows_scored(data, settings)
    # A standard error needs two values.
    draws = max(settings.draws, math.ceil(2 / rows))
    count = rows * draws
    # Shuffled, or the start of the data would always meet the least noise.
    strata = torch.from_numpy(permutation(count, settings.seed, 2))
    size = min(rows_at_once, count)
    # All workers make as many calls, of one shape. What lies beyond the end repeats the last draw.
    starts = range(
        world.rank * size, math.ceil(count / (size * world.size)) * size * world.size, size * world.size
    )
    chunks = [torch.arange(start, start + size).clamp(max=count - 1) for start in starts]
    losses = torch.zeros(starts.stop, dtype=torch.float64, device=world.device)
    for start, items, tokens in zip(starts, chunks, _read_ahead(data, chunks, draws), strict=True):
        noise = Noise.for_rows(items.to(world.device), settings.seed, "score")
        time = noise.stratified(strata[items].to(world.device), count)
        batch = Batch(tokens.to(world.device), time, noise, torch.ones_like(time))
        losses[start : start + size] = bound.loss(model, batch)[1]
        advance(min(count, start + size * world.size), count)
    by_time = world.total(losses)[:count][strata.argsort()]
    # Neighbouring strata have nearly the same mean, so their differences show the variance within one.
    variance = by_time.diff().square().mean() / 2
    return Score(float(by_time.mean()), math.sqrt(variance / count), rows * data.length)


def _read_ahead(data: Rows, chunks: list[torch.Tensor], draws: int) -> Iterator[torch.Tensor]:
    def read(items: torch.Tensor) -> torch.Tensor:
        rows = (items // draws).numpy()
        return torch.from_numpy(data.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]].astype(np.int64))

    with ThreadPoolExecutor(_READS_AHEAD) as readers:
        pending = deque(readers.submit(read, items) for items in chunks[:_READS_AHEAD])
        for items in chunks[_READS_AHEAD:]:
            pending.append(readers.submit(read, items))
            yield pending.popleft().result()
        yield from (tokens.result() for tokens in pending)
