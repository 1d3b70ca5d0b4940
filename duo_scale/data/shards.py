"""Prepared data: fixed-width rows in shards, and the manifest that commits them.

Each row is followed by its own CRC-32, so any range of rows can be fetched and checked without an index.
The CRC starts from the row's number and the data set's key, and so also catches a row in the wrong place.
"""

import bisect
import itertools
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import ClassVar, Self

import numpy as np

from duo_scale.config.choice import omit_if_default
from duo_scale.data.cache import RowCache
from duo_scale.data.order import drawn_before
from duo_scale.data.pairs import mark_prompts
from duo_scale.data.tokenizer import Tokenizer, TokenizerInfo
from duo_scale.errors import DamagedError, UserError
from duo_scale.storage.records import Blob, InnerName, Part, Record, digest
from duo_scale.storage.store import Store, locate

MANIFEST, ALIAS = "manifest.json", "alias.json"
# Rows that are taken from all over a data set come in at most this many stretches, each a request.
_STRETCHES = 64


class Manifest(Record):
    FORMAT: ClassVar[str] = "duo-scale/data-set"
    VERSION: ClassVar[int] = 3

    key: str  # of everything that decides the tokens
    fingerprint: str  # of the token ids alone
    sources: list[str]
    tokenizer: TokenizerInfo
    length: int
    eos_between_documents: bool
    rows: int
    rows_per_shard: int
    documents: int
    blank_documents: int
    dropped_tokens: int
    shards: list[Blob]
    # Whether each row is one prompt with its response, and how many of those did not fit a row.
    pairs: bool = False
    too_long: int = 0
    packing_version: int = 1
    # How many files its documents came from. Packing version 1 did not count them.
    files: int | None = None
    # Whether some chat fills several rows, which a split by rows would part.
    has_chats_of_several_rows: bool = omit_if_default(False)


class Alias(Record):
    """A pointer from a pruned data set's folder to another in the root that has the same rows."""

    FORMAT: ClassVar[str] = "duo-scale/data-alias"

    url: InnerName


class RowCodec:
    def __init__(self, key: str, length: int, vocabulary: int) -> None:
        self._salt = int(key[:8], 16)
        self._layout = np.dtype([("ids", "<u2" if vocabulary <= 2**16 else "<u4", length), ("crc", "<u4")])
        self.row_bytes = self._layout.itemsize

    def _checksums(self, ids: np.ndarray, first_row: int) -> list[int]:
        return [zlib.crc32(row, (self._salt + number) % 2**32) for number, row in enumerate(ids, first_row)]

    def encode(self, ids: np.ndarray, first_row: int) -> bytes:
        rows = np.empty(len(ids), self._layout)
        rows["ids"] = ids
        rows["crc"] = self._checksums(rows["ids"], first_row)
        return rows.tobytes()

    def decode(self, content: bytes, first_row: int, count: int) -> np.ndarray | None:
        """Returns the token ids, or None unless `content` is exactly those rows."""
        if len(content) != count * self.row_bytes:
            return None
        rows = np.frombuffer(content, self._layout)
        return rows["ids"] if rows["crc"].tolist() == self._checksums(rows["ids"], first_row) else None


class Weighted(Part):
    name: str
    weight: float
    ref: "DataRef"


class DataRef(Part):
    """A reference to a prepared data set, to a range of its rows, or to a mixture of such."""

    # Of a mixture, its first part's.
    url: str
    rows: tuple[int, int] | None = None
    mixture: tuple[Weighted, ...] = omit_if_default(())
    # Whether `rows` is one side of a split whose held-out rows lie all over the data set, and not at its end.
    is_spread: bool = omit_if_default(False)

    @property
    def parts(self) -> list["DataRef"]:
        return [each.ref for each in self.mixture] or [self]

    @classmethod
    def to(cls, store: Store, root: Store, rows: tuple[int, int] | None = None) -> Self:
        """Refers to `store`, by a relative URL if it lies in the root, so that the root can be moved."""
        return cls(url=store.url.removeprefix(root.url_of("")), rows=rows)


class Dataset:
    # Of a mixture's parts.
    names: Sequence[str] = ()

    def __init__(self, store: Store, manifest: Manifest, rows: tuple[int, int] | None = None) -> None:
        self.store, self.manifest = store, manifest
        self.first_row, stop = rows or (0, manifest.rows)
        self.rows, self.length = stop - self.first_row, manifest.length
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
        shares = zip(self.parts, self.shares, strict=True)
        return float(sum(share for part, share in shares if part.manifest.pairs))

    @property
    def has_several_files(self) -> bool:
        return (self.manifest.files or 1) > 1

    @property
    def examples_left_out(self) -> int:
        """Counts the pairs that were too long. Some rows of a data set bear their share of its count."""
        return sum(math.ceil(part.manifest.too_long * part.rows / part.manifest.rows) for part in self.parts)

    def sample(self, rows: int | None) -> "Dataset":
        """Returns at most so many rows: the first or, if it has several files, some from all over it."""
        if rows is None or rows >= self.rows:
            return self
        return Selection(self, _stretches(self.rows, rows) if self.has_several_files else [(0, rows)])

    @classmethod
    def find(cls, root: Store, ref: DataRef) -> "Dataset | None":
        if ref.mixture:
            found = [data for each in ref.parts if (data := Dataset.find(root, each))]
            return Mixture(found, ref) if len(found) == len(ref.mixture) else None
        # The first release named data in the root by its whole path, which a move of the root changed.
        parts = ref.url.split("/") if ref.url == locate(root, ref.url).url else []
        urls = [ref.url, *("/".join(parts[start:]) for start in range(2, len(parts)) if parts[start])]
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
        url = locate(root, next(each.url for each in ref.parts if not cls.find(root, each))).url
        raise UserError(f"there is no prepared data set at {url}; make it with `duo-scale prepare`")

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, self.manifest.tokenizer)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns token ids [stop − start, length], checked against their CRCs. Prompts are marked."""
        start, stop, size = start + self.first_row, stop + self.first_row, self.manifest.rows_per_shard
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
        name, first = self.manifest.shards[shard].name, shard * self.manifest.rows_per_shard
        span = (start - first) * self._codec.row_bytes, (stop - first) * self._codec.row_bytes
        advice = f"restore it from a copy, or delete {self.store.url} and prepare the data again"
        cached_as = f"{self.manifest.shards[shard].sha256[:24]}-{start}-{stop}"
        cached = self._cache.get(cached_as) if self._cache else None
        if cached and (ids := self._codec.decode(cached, start, stop - start)) is not None:
            return ids
        # A second read tells damage on the way from damage at rest.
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


def _stretches(total: int, wanted: int) -> list[tuple[int, int]]:
    """Returns evenly spaced ranges that hold `wanted` of `total` rows. The last ends with the last row."""
    count = min(wanted, _STRETCHES)
    ranges = []
    for number in range(1, count + 1):
        skipped = (total - wanted) * number // count
        ranges.append((skipped + wanted * (number - 1) // count, skipped + wanted * number // count))
    return ranges


def _spread_side(whole: Dataset, rows: tuple[int, int]) -> Selection:
    """`rows` counts as if the held-out rows had been moved to the end."""
    start, stop = rows
    held_out = _stretches(whole.rows, whole.rows - (start or stop))
    if start:
        return Selection(whole, held_out)
    gaps = [(before[1], after[0]) for before, after in itertools.pairwise([(0, 0), *held_out])]
    return Selection(whole, gaps)


class Mixture(Dataset):
    """Its parts' rows, taken in their shares until one runs out.

    Training goes on past that, and a bound is weighed from those of the parts.
    """

    def __init__(self, parts: list[Dataset], ref: DataRef) -> None:
        super().__init__(parts[0].store, parts[0].manifest)
        self.names = [each.name for each in ref.mixture]
        weights = [Fraction(str(each.weight)) for each in ref.mixture]
        self._parts, self._shares = parts, [weight / sum(weights) for weight in weights]
        self.fingerprint = digest([[each.fingerprint for each in parts], list(map(str, self._shares))])

        def runs_out(rows: int) -> bool:
            return any(n > each.rows for n, each in zip(drawn_before(rows, self._shares), parts, strict=True))

        self.rows = bisect.bisect(range(1, sum(each.rows for each in parts) + 1), False, key=runs_out)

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


def whereabouts(root: Store, ref: DataRef) -> Store:
    """Where the rows are now, or else where they were. A store outside the root is not asked."""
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
