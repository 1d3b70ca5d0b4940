"""Reading prepared data: a whole data set, some of its rows, or a mixture of several."""

import bisect
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Self

import numpy as np

from duo_scale.config.choice import omit_if_default
from duo_scale.data.cache import RowCache
from duo_scale.data.order import drawn_before
from duo_scale.data.pairs import mark_prompts
from duo_scale.data.shard_format import ALIAS, MANIFEST, Alias, Manifest, RowCodec
from duo_scale.data.tokenizer import Tokenizer, TokenizerInfo
from duo_scale.errors import DamagedError, UserError
from duo_scale.old_formats import records_v1_v2
from duo_scale.storage.records import Part, digest
from duo_scale.storage.store import Store, locate

# Rows that are taken from all over a data set come in at most this many ranges, each a request.
_MOST_RANGES = 64


class MixturePart(Part):
    """One part of a mixture, with its weight."""

    name: str
    weight: float
    ref: "DataRef"


class DataRef(Part):
    """A reference to a prepared data set, to a range of its rows, or to a mixture of such."""

    # For a mixture, this is the URL of its first part.
    url: str
    rows: tuple[int, int] | None = None
    mixture: tuple[MixturePart, ...] = omit_if_default(())
    # Whether `rows` is one side of a split whose held-out rows lie all over the data set, and not at its end.
    is_spread: bool = omit_if_default(False)

    @property
    def parts(self) -> list["DataRef"]:
        return [part.ref for part in self.mixture] or [self]

    @classmethod
    def to(cls, store: Store, root: Store, rows: tuple[int, int] | None = None) -> Self:
        """Refers to `store`, by a relative URL if it lies in the root, so that the root can be moved."""
        return cls(url=store.url.removeprefix(root.url_of("")), rows=rows)


class Dataset:
    """The rows of a prepared data set, or a range of them."""

    # The names of a mixture's parts. Any other data set has none.
    names: Sequence[str] = ()

    def __init__(self, store: Store, manifest: Manifest, rows: tuple[int, int] | None = None) -> None:
        self.store = store
        self.manifest = manifest
        self.first_row, stop = rows or (0, manifest.rows)
        self.rows = stop - self.first_row
        self.length = manifest.length
        self._codec = RowCodec(manifest.key, manifest.length, manifest.tokenizer.size)
        self._cache = RowCache.of_this_machine() if store.local_path is None else None
        self.fingerprint = digest([manifest.fingerprint, rows]) if rows else manifest.fingerprint

    @property
    def parts(self) -> list["Dataset"]:
        return [self]

    @property
    def shares(self) -> list[Fraction]:
        return [Fraction(1)]

    @property
    def sources(self) -> list[str]:
        return [source for part in self.parts for source in part.manifest.sources]

    @property
    def has_pairs(self) -> bool:
        return any(part.manifest.pairs for part in self.parts)

    @property
    def pair_share(self) -> float:
        """Returns the share of the rows that hold a prompt and a response."""
        shares = zip(self.parts, self.shares, strict=True)
        return float(sum(share for part, share in shares if part.manifest.pairs))

    @property
    def has_several_files(self) -> bool:
        return (self.manifest.files or 1) > 1

    @property
    def examples_left_out(self) -> int:
        """Counts the pairs that were too long. For only some of the rows, the count is in proportion."""
        return sum(math.ceil(part.manifest.too_long * part.rows / part.manifest.rows) for part in self.parts)

    def sample(self, rows: int | None) -> "Dataset":
        """Returns at most so many rows: the first or, if it has several files, some from all over it."""
        if rows is None or rows >= self.rows:
            return self
        ranges = _spaced_ranges(self.rows, rows) if self.has_several_files else [(0, rows)]
        return Selection(self, ranges)

    @classmethod
    def find(cls, root: Store, ref: DataRef) -> "Dataset | None":
        """Returns the data set that `ref` names, or None if it, or any part of it, is not there."""
        if ref.mixture:
            found = [data for part in ref.parts if (data := Dataset.find(root, part))]
            return Mixture(found, ref) if len(found) == len(ref.mixture) else None
        urls = [ref.url, *records_v1_v2.urls_after_move(ref.url, locate(root, ref.url).url)]
        for url in urls:
            store = locate(root, url)
            if manifest := Manifest.find(store, MANIFEST):
                if ref.rows and ref.is_spread:
                    return _spread_side(cls(store, manifest), ref.rows)
                return cls(store, manifest, ref.rows)
            # What an alias names may itself have been pruned since.
            if (alias := Alias.find(store, ALIAS)) and alias.url not in urls:
                urls.append(alias.url)
        return None

    @classmethod
    def open(cls, root: Store, ref: DataRef) -> "Dataset":
        if data := cls.find(root, ref):
            return data
        missing = next(part for part in ref.parts if not cls.find(root, part))
        url = locate(root, missing.url).url
        raise UserError(f"there is no prepared data set at {url}; make it with `duo-scale prepare`")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, self.manifest.tokenizer)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns token ids [stop − start, length], checked against their CRCs. Prompts are marked."""
        start += self.first_row
        stop += self.first_row
        size = self.manifest.rows_per_shard
        rows = np.concatenate(
            [
                self._read_shard(shard, max(start, shard * size), min(stop, (shard + 1) * size))
                for shard in range(start // size, (stop - 1) // size + 1)
            ]
        )
        if not self.manifest.pairs:
            return rows
        tokenizer = self.manifest.tokenizer
        return mark_prompts(rows, tokenizer.eos, has_template=tokenizer.chat_template is not None)

    def _read_shard(self, shard: int, start: int, stop: int) -> np.ndarray:
        name = self.manifest.shards[shard].name
        first = shard * self.manifest.rows_per_shard
        span = (start - first) * self._codec.row_bytes, (stop - first) * self._codec.row_bytes
        advice = f"restore it from a copy, or delete {self.store.url} and prepare the data again"
        cached_as = f"{self.manifest.shards[shard].sha256[:24]}-{start}-{stop}"
        cached = self._cache.get(cached_as) if self._cache else None
        if cached and (ids := self._codec.decode(cached, start, stop - start)) is not None:
            return ids
        # A second read tells damage in transit from damage in the store.
        for _ in range(2):
            try:
                content = self.store.read(name, span)
            except FileNotFoundError:
                raise DamagedError(f"{self.store.url_of(name)} is missing; {advice}") from None
            if (ids := self._codec.decode(content, start, stop - start)) is not None:
                if self._cache:
                    self._cache.put(cached_as, content)
                return ids
        raise DamagedError(f"{self.store.url_of(name)} is damaged within rows {start}–{stop - 1}; {advice}")


class Selection(Dataset):
    """Some ranges of a data set's rows, one after another."""

    def __init__(self, whole: Dataset, ranges: list[tuple[int, int]]) -> None:
        super().__init__(whole.store, whole.manifest)
        self._whole = whole
        self._ranges = ranges
        self.rows = sum(stop - start for start, stop in ranges)
        self.fingerprint = digest([whole.fingerprint, ranges])

    @property
    def has_several_files(self) -> bool:
        return len(self._ranges) > 1

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        passed = 0
        for first, last in self._ranges:
            low = max(first, first + start - passed)
            high = min(last, first + stop - passed)
            if low < high:
                pieces.append(self._whole.read(low, high))
            passed += last - first
        return np.concatenate(pieces)


def _spaced_ranges(total: int, wanted: int) -> list[tuple[int, int]]:
    """Returns evenly spaced ranges that hold `wanted` of `total` rows. The last ends with the last row."""
    count = min(wanted, _MOST_RANGES)
    ranges = []
    for number in range(1, count + 1):
        skipped = (total - wanted) * number // count
        ranges.append((skipped + wanted * (number - 1) // count, skipped + wanted * number // count))
    return ranges


def _spread_side(whole: Dataset, rows: tuple[int, int]) -> Selection:
    """Returns one side of a split whose held-out rows lie all over the data set.

    `rows` counts as if the held-out rows had been moved to the end.
    """
    start, stop = rows
    is_held_out = start > 0
    training_rows = start if is_held_out else stop
    held_out = _spaced_ranges(whole.rows, whole.rows - training_rows)
    if is_held_out:
        return Selection(whole, held_out)
    gaps = [(before[1], after[0]) for before, after in itertools.pairwise([(0, 0), *held_out])]
    return Selection(whole, gaps)


class Mixture(Dataset):
    """The rows of several data sets, interleaved in their shares until one of them runs out.

    Training goes on past that point, and a likelihood bound is the weighted mean of the parts' bounds.
    """

    def __init__(self, parts: list[Dataset], ref: DataRef) -> None:
        super().__init__(parts[0].store, parts[0].manifest)
        self.names = [part.name for part in ref.mixture]
        weights = [Fraction(str(part.weight)) for part in ref.mixture]
        self._parts = parts
        self._shares = [weight / sum(weights) for weight in weights]
        self.fingerprint = digest([[part.fingerprint for part in parts], list(map(str, self._shares))])

        def runs_out(rows: int) -> bool:
            counts = drawn_before(rows, self._shares)
            return any(count > part.rows for count, part in zip(counts, parts, strict=True))

        total_rows = sum(part.rows for part in parts)
        self.rows = bisect.bisect(range(1, total_rows + 1), False, key=runs_out)

    @property
    def parts(self) -> list[Dataset]:
        return self._parts

    @property
    def shares(self) -> list[Fraction]:
        return self._shares

    def read(self, start: int, stop: int) -> np.ndarray:
        counts = np.array([drawn_before(row, self._shares) for row in range(start, stop + 1)])
        rows = np.empty((stop - start, self.length), np.int64)
        for part, taken in zip(self._parts, counts.T, strict=True):
            if taken[0] < taken[-1]:
                rows[np.diff(taken) > 0] = part.read(int(taken[0]), int(taken[-1]))
        return rows


def locate_data(root: Store, ref: DataRef) -> Store:
    """Returns where the rows are now, or else where they were. A store outside the root is not contacted."""
    named = locate(root, ref.url)
    with suppress(DamagedError, UserError):
        if named.url.startswith(root.url_of("")) and (data := Dataset.find(root, ref)):
            return data.store
    return named


def require_same_tokenizer(
    data: Dataset,
    expected: TokenizerInfo,
    owner: str,
    advice: str = "Prepare the text with the same one",
    may_change_template: bool = False,
) -> None:
    """Refuses data that was prepared with another tokenizer than the one that `owner` uses."""
    for part in data.parts:
        if (found := part.manifest.tokenizer).fingerprint != expected.fingerprint:
            raise UserError(
                f"the tokenizer does not match the data: {owner} uses {expected}, but {part.store.url} was "
                f"prepared with {found}. {advice}"
            )
        if part.manifest.pairs and found.chat_template != expected.chat_template and not may_change_template:
            raise UserError(
                f"the tokenizer does not match the data: {owner} lays out chats otherwise than the tokenizer "
                f"that {part.store.url} was prepared with, as their chat templates differ. {advice}"
            )
