"""The stored form of prepared data: fixed-width rows in shards, and the manifest that commits them.

Each row is followed by its own CRC-32, so any range of rows can be fetched and checked without an index.
The CRC starts from the row's number and the data set's key, and so also catches a row in the wrong place.
"""

import zlib
from typing import ClassVar

import numpy as np

from duo_scale.config.choice import omit_if_default
from duo_scale.data.tokenizer import TokenizerInfo
from duo_scale.storage.records import Blob, InnerName, Record

MANIFEST = "manifest.json"
ALIAS = "alias.json"


class Manifest(Record):
    """The description of a prepared data set. It is written last, and so commits the shards."""

    FORMAT: ClassVar[str] = "duo-scale/data-set"
    VERSION: ClassVar[int] = 3

    # A hash of everything that decides the tokens.
    key: str
    # A hash of the token ids alone.
    fingerprint: str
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
    # Whether some chat fills several rows, which a split by rows could separate.
    has_chats_of_several_rows: bool = omit_if_default(False)


class Alias(Record):
    """A pointer from a pruned data set's folder to another in the root that has the same rows."""

    FORMAT: ClassVar[str] = "duo-scale/data-alias"

    url: InnerName


class RowCodec:
    """Converts between rows of token ids and their bytes in a shard."""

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
        if rows["crc"].tolist() != self._checksums(rows["ids"], first_row):
            return None
        return rows["ids"]
