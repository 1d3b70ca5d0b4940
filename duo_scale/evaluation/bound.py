"""Monte Carlo estimates of a likelihood bound, with their standard error."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np
import torch

from duo_scale.config.recipe import Scoring
from duo_scale.data.order import permutation
from duo_scale.data.pairs import is_counted
from duo_scale.diffusion.noise import Noise
from duo_scale.diffusion.schedule import FIRST_TIME
from duo_scale.errors import UserError
from duo_scale.evaluation.contrast import error_terms
from duo_scale.methods.base import Batch, Bound, Method
from duo_scale.methods.prompts import Prompted, unmark
from duo_scale.runtime.world import World

_READS_AHEAD = 4


class Rows(Protocol):
    """Rows of tokens of one length, which can be read by range."""

    rows: int
    length: int

    def read(self, start: int, stop: int) -> np.ndarray: ...


class RowsInMemory:
    """Rows of tokens in memory, which can be read as a data set's are."""

    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens = tokens
        self.rows, self.length = tokens.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop]


@dataclass(frozen=True)
class Score:
    """A bound on the negative log-likelihood, in nats for each of the `tokens` that were scored."""

    nll: float
    stderr: float
    tokens: int
    # Mask tokens in the text, to which absorbing diffusion gives no probability.
    tokens_left_out: int = 0
    # Pairs that were too long for a row.
    examples_left_out: int = 0
    # For a single text, the first tokens of its prompt that did not fit in the row.
    tokens_cut: int = 0

    @property
    def ppl(self) -> float:
        return perplexity(self.nll)

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of all the tokens together, in nats."""
        return -self.nll * self.tokens


@dataclass(frozen=True)
class PairableScore(Score):
    """A score with its `error_terms`, which pair it with another model's on the same rows and noise."""

    error_terms: tuple[float, ...] = ()


def weighed(values: Sequence[float], shares: Sequence[Fraction]) -> float:
    """Returns the mean of the values, weighted by shares that sum to 1."""
    return sum(value * float(share) for value, share in zip(values, shares, strict=True))


def weighted_score(scores: Sequence[Score], shares: Sequence[Fraction], is_exact: bool) -> Score:
    """Returns a mixture's score: the mean of its sources' own, by their weights."""
    if len(scores) == 1:
        return scores[0]
    errors = [score.stderr * float(share) for score, share in zip(scores, shares, strict=True)]
    return Score(
        weighed([score.nll for score in scores], shares),
        # The sources' bounds meet the same noise, so their errors are not independent. The sum covers that.
        math.hypot(*errors) if is_exact else sum(errors),
        sum(score.tokens for score in scores),
        sum(score.tokens_left_out for score in scores),
    )


def perplexity(nll: float) -> float:
    # A diverged network, or a loose bound, can pass the largest float.
    return math.exp(min(nll, 700))


def is_cut_off(ppl: float) -> bool:
    """Says whether `perplexity` may have capped this value."""
    return ppl > 1e300


def format_perplexity(ppl: float, decimals: int = 1) -> str:
    """Formats a perplexity, in scientific notation from a million up."""
    if is_cut_off(ppl):
        return "over 1e300"
    return f"{ppl:.{decimals}f}" if ppl < 1e6 else f"{ppl:.2e}"


def require_text_scored(score: Score, framing: int) -> None:
    """Refuses a score of only the `framing` BOS and EOS tokens, which would pass for a low perplexity."""
    if score.tokens_left_out and score.tokens <= framing:
        raise UserError("the text holds nothing but the model's mask token, so there is nothing to score")


def without_repeats(settings: Scoring, method: Method) -> Scoring:
    """Sets one draw for an exact loss, as repeating it would only understate its standard error."""
    return settings.model_copy(update={"draws": 1}) if method.is_causal else settings


def rows_scored(data: Rows, settings: Scoring) -> int:
    return min(data.rows, settings.rows or data.rows)


@torch.no_grad()
def estimate_bound(
    model: object,
    bound: Bound,
    data: Rows,
    settings: Scoring,
    rows_at_once: int,
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> PairableScore:
    """Estimates the bound. Each draw of a row has its own stratum of time, whatever the worker count."""
    rows = rows_scored(data, settings)
    # A standard error needs two values.
    draws = max(settings.draws, math.ceil(2 / rows))
    count = rows * draws
    # Shuffled, or the start of the data would always meet the least noise.
    strata = torch.from_numpy(permutation(count, settings.seed, 2))
    size = min(rows_at_once, count)
    # All workers make as many calls, of one shape. What lies beyond the end repeats the last draw.
    stride = size * world.size
    starts = range(world.rank * size, math.ceil(count / stride) * stride, stride)
    chunks = [torch.arange(start, start + size).clamp(max=count - 1) for start in starts]
    losses = torch.zeros(starts.stop, dtype=torch.float64, device=world.device)
    # For each draw: the tokens that count, and the masks among them.
    tallies = torch.zeros(starts.stop, 2, dtype=torch.long)
    for start, items, marked in zip(starts, chunks, _read_ahead(data, chunks, draws), strict=True):
        tallies[start : start + size, 0] = torch.from_numpy(is_counted(marked.numpy()).sum(1))
        if bound.unscored is not None:
            tallies[start : start + size, 1] = (marked == bound.unscored).sum(1)
        noise = Noise.for_rows(items.to(world.device), settings.seed, "score")
        time = noise.stratified(strata[items].to(world.device), count)
        tokens = marked.to(world.device)
        given = None
        # A negative id marks a token of a prompt, which is given and not scored.
        if marked[:, 0].min() < 0:
            tokens, given = unmark(tokens)
        batch = Batch(tokens, time, noise, torch.ones_like(time), given=given)
        losses[start : start + size] = Prompted(bound).loss(model, batch)[1]
        advance(min(count, start + stride), count)
    counted, left_out = (world.total(tallies)[:count].sum(0) // draws).tolist()
    scored = counted - left_out
    order = strata.argsort()
    by_time = world.total(losses)[:count][order] * (rows * data.length / scored)
    nll = float(by_time.mean())
    stderr = standard_error(by_time, bound, scored * draws)
    unseen = _unseen_variance(nll, scored * draws) if bound.has_rare_losses else 0
    terms = error_terms(by_time.cpu().numpy(), order.numpy() // draws, math.sqrt(unseen))
    return PairableScore(nll, stderr, scored, left_out, error_terms=terms)


def standard_error(by_time: torch.Tensor, bound: Bound, tokens: int) -> float:
    """Returns the standard error of the mean of per-token losses, which are ordered by time stratum.

    `tokens` is the number of tokens that all the draws scored together.
    """
    unseen = _unseen_variance(float(by_time.mean()), tokens) if bound.has_rare_losses else 0
    return math.sqrt(_seen_variance(by_time) + unseen)


def _seen_variance(by_time: torch.Tensor) -> float:
    """Estimates the mean's variance from the differences between neighbouring strata.

    Neighbours have nearly the same mean. The first stratum varies most by far. Like the last it has one
    neighbour, whose difference counts twice.
    """
    halves = by_time.diff().square() / 2
    return float(halves.sum() + (halves[0] + halves[-1]) / 2) / len(by_time) ** 2


def _unseen_variance(nll: float, tokens: int) -> float:
    """Estimates the variance from times so early that all draws together expect no corrupted token.

    Most estimates meet none, so they come out low and their draws show no sign of it. One at time t would
    cost about nll/t, with chance t. That is a variance of nll²/t, integrated here up to the time T at which
    tokens·(T² − FIRST_TIME²)/2 reaches 1. It fades beyond a million tokens.
    """
    return nll * nll / tokens * math.log1p(2 / (tokens * FIRST_TIME**2)) / 2


def _read_ahead(data: Rows, chunks: list[torch.Tensor], draws: int) -> Iterator[torch.Tensor]:
    """Yields the rows for each chunk of draws, while threads read the next few."""

    def read(items: torch.Tensor) -> torch.Tensor:
        rows = (items // draws).numpy()
        return torch.from_numpy(data.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]].astype(np.int64))

    with ThreadPoolExecutor(_READS_AHEAD) as readers:
        pending = deque(readers.submit(read, items) for items in chunks[:_READS_AHEAD])
        for items in chunks[_READS_AHEAD:]:
            pending.append(readers.submit(read, items))
            yield pending.popleft().result()
        yield from (tokens.result() for tokens in pending)
