"""Drawing samples from a network, on any number of workers."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from duo_scale.config.recipe import Sampling
from duo_scale.data.examples import decode_answer
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.models.network import Network
from duo_scale.recipes.components import sampler_of
from duo_scale.registry.partial_samples import DrawnRow
from duo_scale.registry.run import Run
from duo_scale.registry.traits import MethodTraits
from duo_scale.runtime.world import World
from duo_scale.sampling.base import FREE, SampleBatch, Sampler
from duo_scale.sampling.windows import SlidingWindows, window_starts
from duo_scale.tasks.conditioning import (
    are_answers,
    asks_as_pair,
    conditioning_rows,
    ends_at_eos,
    long_texts,
    longest_row,
)
from duo_scale.tasks.networks import method_in
from duo_scale.training.batches import Share

# Shown in place of a token that is still masked.
_MASK = "░"


@dataclass(frozen=True)
class Drawn:
    """The finished samples of a request, in the order of their numbers."""

    texts: list[str]
    tokens: list[list[int]]
    # The most calls that any sample took.
    network_calls: int


def sample_batch(
    method: Method,
    settings: Sampling,
    indices: Tensor,
    length: int,
    given: Sequence[Sequence[int]] = ((),),
    stop: int | None = None,
    row_length: int | None = None,
) -> SampleBatch:
    """Returns what a sampler is given to draw the samples with these numbers."""
    options = settings.model_dump(include={"seed", "top_p", "temperature", "greedy_tail"})
    options |= {"stop": stop, "is_masked": method.has_mask_token, "row_length": row_length}
    levels = method.sampling_levels(settings.steps)
    return SampleBatch(indices, length, method.vocabulary, levels, tuple(map(tuple, given)), **options)


def _extent(method: Method, texts: list[list[int]] | None, run: Run) -> tuple[int, bool]:
    """Returns the length that the sampler draws at once, and whether the texts take windows of it."""
    if texts is None:
        return run.record.recipe.data.length, False
    limit = longest_row(run)
    longest = max(map(len, texts))
    layout = method.block_layout
    if layout and longest < limit:
        return min(limit, layout.size * layout.count(longest)), False
    return limit, True


@dataclass
class _WorkerShare:
    """Draws one worker's share of the samples, a batch at a time. `draw` describes the last three fields."""

    network: Network
    method: Method
    sampler: Sampler
    settings: Sampling
    # These two are as in SampleBatch.
    length: int
    row_length: int | None
    # What each sample starts as: the start of one row or, with `uses_windows`, a whole text with gaps.
    starts: list[list[int]]
    uses_windows: bool
    stop: int | None
    batch_size: int
    world: World
    watch: Callable[[Tensor], None]
    earlier: Mapping[int, DrawnRow]
    keep: Callable[[dict[int, DrawnRow]], None]

    def __post_init__(self) -> None:
        # Every worker draws the same number of full batches. Samples beyond the request are thrown away.
        stride = self.batch_size * self.world.size
        firsts = [start + self.world.rank * self.batch_size for start in range(0, self.settings.rows, stride)]
        self._batches = [range(first, first + self.batch_size) for first in firsts]
        self._calls_in_batch = 0
        self.rows: dict[int, list[int]] = {}
        self.most_calls = 0

    def expected_calls(self) -> int:
        """Estimates the network calls that are left, for the progress bar."""
        batches = sum(not self._is_finished(numbers) for numbers in self._batches)
        windows = len(window_starts(max(self.starts, key=len), self.length)) if self.uses_windows else 1
        typical = sample_batch(self.method, self.settings, torch.arange(1), self.length)
        return batches * windows * self.sampler.calls(typical)

    def steps(self) -> Iterator[None]:
        """Fills in `rows` and `most_calls`, and yields after each of the sampler's steps."""
        for numbers in self._batches:
            self._calls_in_batch = min(self._earlier_calls(number) for number in numbers)
            if self._is_finished(numbers):
                self.rows.update((number, self.earlier[number].tokens) for number in numbers)
            else:
                yield from self._draw_samples(numbers)
            self.most_calls = max(self.most_calls, self._calls_in_batch)

    def _earlier_calls(self, number: int) -> int:
        return self.earlier[number].network_calls if number in self.earlier else 0

    def _is_finished(self, numbers: range) -> bool:
        return all(number in self.earlier and FREE not in self.earlier[number].tokens for number in numbers)

    def _draw_samples(self, numbers: range) -> Iterator[None]:
        starts = [self.starts[min(number, len(self.starts) - 1)] for number in numbers]
        indices = torch.arange(numbers.start, numbers.stop, device=self.world.device)
        batch = sample_batch(
            self.method, self.settings, indices, self.length, starts, self.stop, self.row_length
        )
        is_watched = numbers.start == 0
        if not self.uses_windows:
            tokens = yield from self._run_sampler(batch, is_watched)
            self._record(numbers, tokens.tolist())
            return
        windows = SlidingWindows(batch, self.method.is_causal)
        for number in self.earlier.keys() & numbers:
            windows.texts[number - numbers.start] = list(self.earlier[number].tokens)
        for window in windows:
            tokens = yield from self._run_sampler(window, is_watched)
            windows.write_back(tokens)
            if self.stop is not None:
                windows.end_at(self.stop)
            self._record(numbers, windows.texts)

    def _run_sampler(self, batch: SampleBatch, is_watched: bool) -> Generator[None, None, Tensor]:
        """Yields after each of the sampler's steps, and returns the finished rows."""
        misuse = f"the sampler {self.sampler.kind} must yield token ids of the shape [rows, length]"
        tokens = None
        # Calls are counted and not taken on trust, as figures are compared at equal numbers of them.
        with self.network.register_forward_hook(self._count_call):
            for tokens in self.sampler.sample(self.network, batch):
                if tokens.shape != (self.batch_size, batch.length) or tokens.is_floating_point():
                    raise UserError(misuse)
                if is_watched:
                    self.watch(batch.impose(tokens)[0])
                yield
        if tokens is None:
            raise UserError(misuse)
        return batch.impose(tokens)

    def _count_call(self, *_: object) -> None:
        self._calls_in_batch += 1

    def _record(self, numbers: range, rows: list[list[int]]) -> None:
        drawn = dict(zip(numbers, rows, strict=True))
        self.rows.update(drawn)
        calls = self._calls_in_batch
        self.keep({number: DrawnRow(tokens=row, network_calls=calls) for number, row in drawn.items()})


@torch.no_grad()
def draw(
    network: Network,
    run: Run,
    settings: Sampling,
    rows_at_once: int,
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
    watch: Callable[[Tensor], None] = lambda row: None,
    earlier: Mapping[int, DrawnRow] | None = None,
    keep: Callable[[dict[int, DrawnRow]], None] = lambda rows: None,
) -> Drawn:
    """Returns all the samples on every worker. Each has noise of its own, whichever worker draws it.

    `watch` gets the first sample's row after each network call. `keep` gets this worker's rows after each
    batch or window. Given those as `earlier`, a later call draws only what is left.
    """
    method = method_in(run.record)
    tokenizer = run.tokenizer()
    sampler = sampler_of(method, settings.sampler, settings.guidance)
    prompts = conditioning_rows(settings, run)
    whole_texts = long_texts(prompts, settings, run)
    stop = tokenizer.eos if ends_at_eos(settings, run) else None
    row_length = run.record.recipe.data.length
    length, uses_windows = _extent(method, whole_texts, run)
    passes_row_end = max(map(len, whole_texts or [[]])) >= row_length and longest_row(run) > row_length
    if length > row_length:
        rows_at_once = max(1, rows_at_once * row_length // length)
    share = _WorkerShare(
        network=network,
        method=method,
        sampler=sampler,
        settings=settings,
        length=length,
        row_length=row_length if passes_row_end else None,
        starts=whole_texts if whole_texts and uses_windows else prompts,
        uses_windows=uses_windows,
        stop=stop,
        batch_size=Share.of(settings.rows, 0, world.size, rows_at_once).micro_rows,
        world=world,
        watch=watch,
        earlier=earlier or {},
        keep=keep,
    )
    world.in_step(share.steps(), share.expected_calls(), advance)

    by_number: dict[int, list[int]] = {}
    for worker_rows in world.gather(share.rows):
        by_number.update(worker_rows)
    rows = [by_number[number] for number in range(settings.rows)]
    if whole_texts:
        # A last block is drawn whole.
        rows = [row[: len(text)] for row, text in zip(rows, whole_texts, strict=True)]
    network_calls = max(world.gather(share.most_calls))
    if stop is None:
        return Drawn([tokenizer.decode(row) for row in rows], rows, network_calls)

    texts = []
    padded_rows = []
    for prompt, row in zip(prompts, rows, strict=True):
        answer = _answer(row, prompt, stop)
        if not are_answers(settings, run):
            texts.append(tokenizer.decode(prompt + answer))
        elif asks_as_pair(settings, run):
            texts.append(decode_answer(answer, tokenizer))
        else:
            texts.append(tokenizer.decode(answer))
        padding = [stop] * (len(row) - len(prompt) - len(answer))
        padded_rows.append(prompt + answer + padding)
    return Drawn(texts, padded_rows, network_calls)


def cut_off(rows: list[list[int]], settings: Sampling, run: Run) -> list[bool]:
    """Says of each of `draw`'s rows whether it is an answer that ran out of room before it ended."""
    if not are_answers(settings, run):
        return [False] * len(rows)
    # An answer is padded with EOS. The last token of a single row is always one, so it shows nothing.
    is_single_row = long_texts(conditioning_rows(settings, run), settings, run) is None
    last = -2 if is_single_row else -1
    return [row[last] != run.record.tokenizer.eos for row in rows]


def tokens_per_call(rows: list[list[int]], network_calls: int, settings: Sampling, run: Run) -> float:
    """Returns the tokens that the longest of `draw`'s rows drew, for each network call."""
    eos = run.record.tokenizer.eos
    counts = []
    for prompt, row in zip(conditioning_rows(settings, run), rows, strict=True):
        count = prompt.count(FREE) + len(row) - len(prompt)
        if ends_at_eos(settings, run):
            count = min(count, len(_answer(row, prompt, eos)) + 1)
        counts.append(count)
    return max(counts) / max(1, network_calls)


def _answer(row: list[int], prompt: list[int], stop: int) -> list[int]:
    """Returns the tokens between the prompt and the first `stop` after it."""
    drawn = [*row[len(prompt) :], stop]
    return drawn[: drawn.index(stop)]


def decode_tokens(row: Sequence[int], tokenizer: Tokenizer, method: MethodTraits) -> list[str]:
    """Returns the text of each token of an unfinished row, with a shaded block for each mask."""
    if method.is_left_to_right:
        # BOS stands in for the tokens that are still to come.
        last_drawn = max(
            (position for position, token in enumerate(row) if token != tokenizer.bos), default=0
        )
        row = row[: last_drawn + 1]
    # A sampler of continuous latents has no tokens until its end, and yields masks in their place.
    shows_masks = method.has_mask_token or method.has_continuous_latents
    return [
        _MASK if shows_masks and token == tokenizer.mask else tokenizer.token_text(token) for token in row
    ]
