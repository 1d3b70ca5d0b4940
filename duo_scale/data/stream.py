"""A worker's rows, step after step, fetched ahead of need."""

import math
from collections import deque
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Self

import numpy as np

from duo_scale.data.order import RowBlock, RowOrder, drawn_before
from duo_scale.data.shards import Dataset

_STEPS_AHEAD = 32
_FETCHERS = 8


class RowStream:
    """Yields token ids [len(slots), length] for `first_step` and each later step."""

    def __init__(self, data: Dataset, batch: int, seed: int, slots: range, first_step: int) -> None:
        self._length = data.length
        self._batch = batch
        self._slots = slots
        self._parts = data.parts
        self._shares = data.shares
        # Each part of a mixture is walked as if it filled a batch of its own.
        self._widths = [math.ceil(batch * share) for share in self._shares]
        self._orders = [
            RowOrder(part.rows, data.length, width, seed + number)
            for number, (part, width) in enumerate(zip(self._parts, self._widths, strict=True))
        ]
        # Its threads are daemons, so a fetch that is waiting out an outage cannot keep the process alive.
        self._fetchers = ThreadPool(_FETCHERS)
        self._next_to_plan = first_step
        self._planned: deque[list[tuple[AsyncResult[np.ndarray], int]]] = deque()
        self._current: dict[tuple[int, RowBlock], AsyncResult[np.ndarray]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fetchers.terminate()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> np.ndarray:
        while len(self._planned) <= _STEPS_AHEAD:
            self._plan_step()
        rows = np.empty((len(self._slots), self._length), np.int64)
        for slot, (block, place) in enumerate(self._planned.popleft()):
            rows[slot] = block.get()[place]
        return rows

    def _plan_step(self) -> None:
        """Finds the block and place of each row of one more step, and starts fetching any new blocks."""
        places = []
        for part, draw in self._draws(self._next_to_plan):
            block, place = self._orders[part].locate(*divmod(draw, self._widths[part]))
            places.append(((part, block), place))
        # A slot never returns to a block it has left, so only the blocks of the last step are worth keeping.
        self._current = {
            block: self._current.get(block) or self._fetchers.apply_async(self._fetch, block)
            for block in dict.fromkeys(block for block, _ in places)
        }
        self._planned.append([(self._current[block], place) for block, place in places])
        self._next_to_plan += 1

    def _draws(self, step: int) -> list[tuple[int, int]]:
        """Returns, for each of this worker's slots, the part that it reads and the number of that draw."""
        before = drawn_before(step * self._batch, self._shares)
        after = drawn_before((step + 1) * self._batch, self._shares)
        draws: list[tuple[int, int]] = []
        for part, width in enumerate(self._widths):
            # In the order of the part's own slots, so that a worker keeps to the same blocks.
            numbers = np.arange(before[part], after[part])
            by_slot = numbers[np.argsort(numbers % width, kind="stable")]
            draws += [(part, number) for number in by_slot.tolist()]
        return draws[self._slots.start : self._slots.stop]

    def _fetch(self, part: int, block: RowBlock) -> np.ndarray:
        return self._parts[part].read(block.start, block.stop)[self._orders[part].shuffled_rows(block)]
