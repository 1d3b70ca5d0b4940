"""Which row of the data each position of each step's batch gets: a pure function, at any step.

An epoch shuffles the blocks of the data, and the rows inside each. Every slot (position) of the global batch
reads its own contiguous part of that order, so a batch draws on as many blocks as it has rows, and a worker
fetches only the blocks of its own slots.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# A block is one request to the store.
_BLOCK_TOKENS = 2**17
# Small data gets smaller blocks, so that each epoch still gives the slots different rows.
_FEWEST_BLOCKS_PER_SLOT = 2


class RowBlock(NamedTuple):
    """A range of rows that is fetched in one request, and shuffled anew in each epoch."""

    epoch: int
    start: int
    stop: int


def permutation(count: int, *seed: int) -> np.ndarray:
    """Returns a permutation of `count` numbers that depends only on the seed."""
    # numpy promises that raw bits stay the same across its releases, but not that its shuffles do.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def drawn_before(position: int, shares: Sequence[Fraction]) -> list[int]:
    """Counts each source's rows among the first `position` of a mixture.

    Each source in turn takes its share of what the earlier ones leave, rounded down. So no count ever falls,
    and none is further from its share than there are sources.
    """
    counts = []
    for numerator, denominator in _shares_of_the_rest(tuple(shares)):
        counts.append(position * numerator // denominator)
        position -= counts[-1]
    return counts


@functools.lru_cache(maxsize=8)
def _shares_of_the_rest(shares: tuple[Fraction, ...]) -> list[tuple[int, int]]:
    return [(share / sum(shares[number:])).as_integer_ratio() for number, share in enumerate(shares)]


class RowOrder:
    """The shuffled order of one data set's rows, for a given batch size and seed."""

    def __init__(self, rows: int, length: int, batch: int, seed: int) -> None:
        self._rows = rows
        self._batch = batch
        self._seed = seed
        self.block_rows = max(1, min(_BLOCK_TOKENS // length, rows // (batch * _FEWEST_BLOCKS_PER_SLOT)))
        self._blocks_of = functools.lru_cache(maxsize=4)(self._shuffle_blocks)

    def _shuffle_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row of each block in the epoch's order, and how many rows come before it."""
        block_count = -(-self._rows // self.block_rows)
        starts = permutation(block_count, self._seed, 0, epoch) * self.block_rows
        sizes = np.minimum(self.block_rows, self._rows - starts)
        return starts, np.cumsum(sizes) - sizes

    def locate(self, step: int, slot: int) -> tuple[RowBlock, int]:
        """Returns the block that a slot reads at that step, and the place in its `shuffled_rows`."""
        epoch, drawn = divmod(step * self._batch + slot, self._rows)
        # The epoch's order is divided among the slots, and the first `remainder` of them get one more row.
        offset, share = divmod(drawn, self._batch)
        rows_per_slot, remainder = divmod(self._rows, self._batch)
        position = share * rows_per_slot + min(share, remainder) + offset
        starts, before = self._blocks_of(epoch)
        index = int(before.searchsorted(position, side="right")) - 1
        start = int(starts[index])
        return RowBlock(epoch, start, min(start + self.block_rows, self._rows)), position - int(before[index])

    def row(self, step: int, slot: int) -> int:
        """Returns the number of the row that a slot reads at that step."""
        block, place = self.locate(step, slot)
        return block.start + int(self.shuffled_rows(block)[place])

    def shuffled_rows(self, block: RowBlock) -> np.ndarray:
        """Returns the block's rows in the order they are visited, counted from its start."""
        return permutation(block.stop - block.start, self._seed, 1, block.epoch, block.start)
