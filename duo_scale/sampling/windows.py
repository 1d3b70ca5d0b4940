"""Text that is longer than a row, drawn a row at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from duo_scale.diffusion.noise import derive_seed
from duo_scale.sampling.base import FREE, SampleBatch


def overlap(length: int) -> int:
    """Returns how many tokens of text a row takes over from the one before."""
    return (length - 2) // 2


def window_starts(text: Sequence[int], length: int) -> list[int]:
    """Returns where in `text` each row that fills its gaps begins. A row has the text's BOS before that."""
    room = length - 2
    starts: list[int] = []
    end = 0
    for position, token in enumerate(text):
        if token != FREE or position < end:
            continue
        # A row that can reach the text's end has no need to leave out more of what came before.
        start = 1 if position <= room else min(position - overlap(length), len(text) - room)
        starts.append(start)
        end = start + room
    return starts


class SlidingWindows:
    """Yields the batches that fill the gaps of texts which begin with BOS.

    Call `write_back` with each batch's result before asking for the next. A row's last token is thrown away,
    as in training it is always an EOS.
    """

    def __init__(self, batch: SampleBatch, is_causal: bool) -> None:
        self.texts = [list(text) for text in batch.given]
        self._batch = batch
        self._is_causal = is_causal
        self._starts = [window_starts(text, batch.length) for text in self.texts]
        self._current_starts: list[int] = []

    def __iter__(self) -> Iterator[SampleBatch]:
        batch = self._batch
        for number in range(max(map(len, self._starts))):
            # A text that is complete repeats its last row, with nothing left to draw.
            self._current_starts = [starts[min(number, len(starts) - 1)] for starts in self._starts]
            rows = [
                [text[0], *text[start : start + batch.length - 2]]
                for text, start in zip(self.texts, self._current_starts, strict=True)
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

    def end_at(self, stop: int) -> None:
        """Fills the gaps of each text that has drawn `stop` with it, so that they take no more windows."""
        for text, given in zip(self.texts, self._batch.given, strict=True):
            if any(token == stop and asked == FREE for token, asked in zip(text, given, strict=True)):
                text[:] = [stop if token == FREE else token for token in text]

    def write_back(self, tokens: Tensor) -> None:
        """Copies the current batch's finished rows into the texts."""
        for text, start, row in zip(self.texts, self._current_starts, tokens.tolist(), strict=True):
            size = min(self._batch.length - 2, len(text) - start)
            text[start : start + size] = row[1 : 1 + size]
