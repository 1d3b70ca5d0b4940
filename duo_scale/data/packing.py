"""Packing one stream of tokens into rows and shards, in a way that survives a kill."""

import hashlib
from typing import ClassVar

import numpy as np

from duo_scale.data.shard_format import RowCodec
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import DamagedError
from duo_scale.storage.records import Blob, Record
from duo_scale.storage.store import Store

SHARD_TOKENS = 2**24
BOOKMARK = "bookmark.json"


class Bookmark(Record):
    """The state of packing after its last whole shard, from which it resumes."""

    FORMAT: ClassVar[str] = "duo-scale/packing-bookmark"
    VERSION: ClassVar[int] = 2

    tokenizer: str
    rows_per_shard: int
    shards: tuple[Blob, ...] = ()
    fingerprint: str = ""
    # Go on from this document, or piece of one, leaving out this many tokens, which are packed already.
    document: int = 0
    packed_tokens: int = 0


def frame(tokens: np.ndarray, length: int, tokenizer: Tokenizer) -> np.ndarray:
    """Cuts tokens into rows of BOS, length − 2 tokens and EOS."""
    body = tokens.reshape(-1, length - 2)
    rows = np.empty((len(body), length), "<u4")
    rows[:, 0] = tokenizer.bos
    rows[:, 1:-1] = body
    rows[:, -1] = tokenizer.eos
    return rows


class Packer:
    """Writes shards. Call `add` with the tokens of every document from `documents` on, then `finish`."""

    def __init__(self, store: Store, key: str, tokenizer: Tokenizer, length: int, shard_tokens: int) -> None:
        self._store = store
        self._tokenizer = tokenizer
        self._length = length
        self.folder = shard_folder(key)
        self._codec = RowCodec(key, length, tokenizer.size)
        try:
            bookmark = Bookmark.find(store, f"{self.folder}/{BOOKMARK}")
        except DamagedError:
            bookmark = None
        self._tokenizer_fingerprint = tokenizer.fingerprint
        if tokenizer.chat_template:
            self._tokenizer_fingerprint += tokenizer.chat_template.fingerprint
        # A hub tokenizer can change under its name between a kill and the next attempt.
        if bookmark is None or bookmark.tokenizer != self._tokenizer_fingerprint:
            rows_per_shard = max(1, shard_tokens // length)
            bookmark = Bookmark(tokenizer=self._tokenizer_fingerprint, rows_per_shard=rows_per_shard)
        self.rows_per_shard = bookmark.rows_per_shard
        self.shards = list(bookmark.shards)
        self.rows = len(self.shards) * self.rows_per_shard
        self.fingerprint = bookmark.fingerprint
        self.documents = bookmark.document
        self._to_skip = bookmark.packed_tokens
        self._buffer = np.empty(self.rows_per_shard * (length - 2), np.uint32)
        self._filled = 0

    def add(self, documents: int, tokens: np.ndarray) -> None:
        """Appends the tokens of so many documents, and writes each shard that they fill with a bookmark."""
        position = min(self._to_skip, len(tokens))
        self._to_skip -= position
        while position < len(tokens):
            taken = tokens[position : position + len(self._buffer) - self._filled]
            self._buffer[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            position += len(taken)
            if self._filled == len(self._buffer):
                self._write_shard()
                bookmark = Bookmark(
                    tokenizer=self._tokenizer_fingerprint,
                    rows_per_shard=self.rows_per_shard,
                    shards=tuple(self.shards),
                    fingerprint=self.fingerprint,
                    document=self.documents,
                    packed_tokens=position,
                )
                self._store.write(f"{self.folder}/{BOOKMARK}", bookmark.encode())
        self.documents += documents

    def finish(self) -> int:
        """Writes the last shard, and returns the number of tokens left over, too few for a row."""
        dropped = self._filled % (self._length - 2)
        self._filled -= dropped
        if self._filled:
            self._write_shard()
        return dropped

    def _write_shard(self) -> None:
        rows = frame(self._buffer[: self._filled], self._length, self._tokenizer)
        # Chained row by row, the fingerprint can be resumed and does not depend on the size of a shard.
        chain = bytes.fromhex(self.fingerprint)
        for row in rows:
            chain = hashlib.sha256(chain + row.tobytes()).digest()
        name = f"{self.folder}/{len(self.shards):05d}.bin"
        self.shards.append(Blob.write(self._store, name, self._codec.encode(rows, self.rows)))
        self.fingerprint = chain.hex()
        self.rows += len(rows)
        self._filled = 0


def shard_folder(key: str) -> str:
    """Names the shards' folder by their key, so attempts with other inputs never share a file."""
    return f"shards-{key[:16]}"
