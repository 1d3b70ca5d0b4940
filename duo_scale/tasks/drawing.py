"""Drawing samples from a network, on any number of workers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from duo_scale.registry.records import DrawnRow, MethodTraits
from duo_scale.registry.run import Run
from duo_scale.runtime.world import World
from duo_scale.sampling.base import FREE, SampleBatch
from duo_scale.sampling.windows import Windows, window_starts
from duo_scale.tasks.conditioning import are_answers, asks_as_pair, conditioning_rows, long_texts
from duo_scale.tasks.networks import method_in
from duo_scale.training.batches import Share

_MASK = "░"


@dataclass(frozen=True)
class Drawn:
    texts: list[str]
    tokens: list[list[int]]
    # The most that a sample took.
    network_calls: int


def sample_batch(
    method: Method,
    settings: Sampling,
    indices: Tensor,
    length: int,
    given: Sequence[Sequence[int]] = ((),),
    stop: int | None = None,
) -> SampleBatch:
    options = settings.model_dump(include={"seed", "top_p", "temperature", "greedy_tail"})
    levels = method.sampling_levels(settings.steps)
    return SampleBatch(
        indices, length, method.vocabulary, levels, tuple(map(tuple, given)), stop=stop, **options
    )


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
    """Every worker gets all the samples. Each has noise of its own, whichever worker draws it.

    `watch` gets the first sample's row after each network call. `keep` gets this worker's rows after each
    batch or window. Given those as `earlier`, a later call draws only what is left.
    """
    method, tokenizer, length = method_in(run.record), run.tokenizer(), run.record.recipe.data.length
    sampler, given = sampler_of(method, settings.sampler), conditioning_rows(settings, run)
    stop, texts = tokenizer.eos if are_answers(settings, run) else None, long_texts(given, settings, run)
    size = Share.of(settings.rows, 0, world.size, rows_at_once).micro_rows
    turns = math.ceil(settings.rows / (size * world.size))
    finished, calls = dict[int, list[int]](), [0] * turns

    def denoise(batch: SampleBatch, turn: int) -> Iterator[Tensor]:
        state = None
        # Calls are counted and not taken on trust, as figures are compared at equal numbers of them.
        with network.register_forward_hook(lambda *_: calls.__setitem__(turn, calls[turn] + 1)):
            for state in sampler.sample(network, batch):
                if state.shape != (size, batch.length) or state.is_floating_point():
                    state = None
                    break
                if world.is_leader and not turn:
                    watch(batch.impose(state)[0])
                yield state
        if state is None:
            raise UserError(f"the sampler {sampler.kind} must yield token ids of the shape [rows, length]")

    earlier = earlier or {}

    def numbers_of(turn: int) -> range:
        first = (turn * world.size + world.rank) * size
        return range(first, first + size)

    def is_drawn(turn: int) -> bool:
        return all(number in earlier and FREE not in earlier[number].tokens for number in numbers_of(turn))

    def work() -> Iterator[None]:
        for turn in range(turns):
            numbers = numbers_of(turn)
            calls[turn] = min(earlier[each].network_calls if each in earlier else 0 for each in numbers)
            if is_drawn(turn):
                finished.update((number, earlier[number].tokens) for number in numbers)
                continue
            starts = [(texts or given)[min(number, len(given) - 1)] for number in numbers]
            indices = torch.arange(numbers.start, numbers.stop, device=world.device)
            whole = sample_batch(method, settings, indices, length, starts, stop)
            windows = Windows(whole, method.is_causal) if texts else None
            if windows:
                for number in earlier.keys() & numbers:
                    windows.texts[number - numbers.start] = list(earlier[number].tokens)
            for batch in windows or [whole]:
                for state in denoise(batch, turn):  # noqa: B007
                    yield
                state = batch.impose(state)
                if windows:
                    windows.take(state)
                drawn = dict(zip(numbers, windows.texts if windows else state.tolist(), strict=True))
                finished.update(drawn)
                keep({at: DrawnRow(tokens=row, network_calls=calls[turn]) for at, row in drawn.items()})

    rounds = len(window_starts(max(texts, key=len), length)) if texts else 1
    usual = sample_batch(method, settings, torch.arange(1), length)
    turns_left = sum(not is_drawn(turn) for turn in range(turns))
    world.in_step(work(), turns_left * rounds * sampler.calls(usual), advance)
    finished = {index: row for share in world.gather(finished) for index, row in share.items()}
    rows = shown = [finished[index] for index in range(settings.rows)]
    if stop is not None:
        shown = [_answer(row, start, stop) for start, row in zip(given, rows, strict=True)]
        rows = [
            [*start, *answer, *[stop] * (len(row) - len(start) - len(answer))]
            for start, answer, row in zip(given, shown, rows, strict=True)
        ]
    is_chat = stop is not None and asks_as_pair(settings, run)
    decoded = [decode_answer(row, tokenizer) if is_chat else tokenizer.decode(row) for row in shown]
    return Drawn(decoded, rows, max(world.gather(max(calls))))


def cut_off(rows: list[list[int]], settings: Sampling, run: Run) -> list[bool]:
    """Says of each of `draw`'s rows whether it is an answer that ran out of room before it ended."""
    if not are_answers(settings, run):
        return [False] * len(rows)
    # An answer is padded with EOS. The last token of a single row is always one, so it shows nothing.
    is_single_row = long_texts(conditioning_rows(settings, run), settings, run) is None
    last = -2 if is_single_row else -1
    return [row[last] != run.record.tokenizer.eos for row in rows]


def _answer(row: list[int], prompt: list[int], stop: int) -> list[int]:
    drawn = [*row[len(prompt) :], stop]
    return drawn[: drawn.index(stop)]


def spelt(row: Sequence[int], tokenizer: Tokenizer, method: MethodTraits) -> list[str]:
    """The text of each token of an unfinished row, with a shade where there is none yet."""
    if method.is_causal:
        # What is still to come is held by BOS.
        row = row[: max((place for place, token in enumerate(row) if token != tokenizer.bos), default=0) + 1]
    hidden = FREE if method.is_causal or method.process == "uniform" else tokenizer.mask
    return [_MASK if token == hidden else tokenizer.spell(token) for token in row]
