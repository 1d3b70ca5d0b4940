"""Text that is longer than a row, drawn a row at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from duo_scale.diffusion.noise import derive_seed
from duo_scale.sampling.base import FREE, SampleBatch


def overlap(length: int) -> int:
    """How many tokens of text a row takes over from the one before."""
    return (length - 2) // 2


def window_starts(text: Sequence[int], length: int) -> list[int]:
    """Where the rows that fill the gaps of `text` begin in it. Each has the text's BOS before it."""
    starts, room, end = list[int](), length - 2, 0
    for gap in (place for place, token in enumerate(text) if token == FREE):
        if gap >= end:
            # A row that can reach the text's end has no need to leave out more of what came before.
            starts.append(1 if gap <= room else min(gap - overlap(length), len(text) - room))
            end = starts[-1] + room
    return starts


class Windows:
    """Fills the gaps of texts that begin with BOS. `take` the last state of each batch before the next.

    A row's last token is thrown away: in training it is always an EOS.
    """

    def __init__(self, batch: SampleBatch, is_causal: bool) -> None:
        self.texts = [list(each) for each in batch.given]
        self._batch, self._is_causal = batch, is_causal
        self._starts = [window_starts(text, batch.length) for text in self.texts]
        self._current: list[int] = []

    def __iter__(self) -> Iterator[SampleBatch]:
        batch = self._batch
        for number in range(max(map(len, self._starts))):
            # A text that is complete repeats its last row, with nothing left to draw.
            self._current = [starts[min(number, len(starts) - 1)] for starts in self._starts]
            rows = [
                [text[0], *text[start : start + batch.length - 2]]
                for text, start in zip(self.texts, self._current, strict=True)
            ]
            # A request that goes on after a stop has drawn its first windows already.
            if not any(FREE in row for row in rows):
                continue
            length = max(map(len, rows)) if self._is_causal else batch.length
            for row in rows:
                while row[-1] == FREE:
                    row.pop()
            seed = derive_seed(batch.seed, "window", number) if number else batch.seed
            yield replace(batch, given=tuple(map(tuple, rows)), length=length, seed=seed)

    def take(self, tokens: Tensor) -> None:
        for text, start, row in zip(self.texts, self._current, tokens.tolist(), strict=True):
            size = min(self._batch.length - 2, len(text) - start)
            text[start : start + size] = row[1 : 1 + size]
