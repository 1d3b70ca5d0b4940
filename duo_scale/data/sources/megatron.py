"""Megatron's token ids: a flat .bin, and an .idx that gives their type and says where each document ends.

After its header, the index holds each sequence's length (int32), each sequence's place in the .bin (int64),
and the number of sequences before each document and after the last (int64). A sequence is a document or a
sentence.
"""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice, pairwise

import numpy as np

from duo_scale.data.sources.arrays import chunks, require_end, take
from duo_scale.data.sources.errors import MAX_CHARACTERS, damaged
from duo_scale.data.sources.records import TokenRecord
from duo_scale.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

OpenIndex = Callable[[], AbstractContextManager[io.BufferedReader]]


def read_megatron(stream: io.BufferedReader, name: str, open_index: OpenIndex) -> Iterator[TokenRecord]:
    index_name = f"the .idx of {name}"
    # An index may take gigabytes, so its two lists are streamed side by side.
    with open_index() as length_stream, open_index() as start_stream:
        dtype, sequences, boundaries = _read_header(length_stream, index_name)
        # The documents' starts follow each sequence's length (4 bytes) and place (8 bytes).
        for _ in chunks(start_stream, index_name, np.dtype("u1"), _HEADER.size + 12 * sequences):
            pass
        lengths = _numbers(length_stream, index_name, "<i4", sequences)
        starts = _numbers(start_stream, index_name, "<i8", boundaries)
        listed = (stop - start for start, stop in pairwise(starts))
        # A writer that never ended a document leaves each sequence as one.
        sizes = listed if boundaries > 1 else (1 for _ in range(sequences))
        for number, size in enumerate(sizes, 1):
            count = sum(islice(lengths, max(size, 0)))
            if size < 0 or count < 0:
                raise damaged(index_name, f"document {number} has a negative length")
            if count > MAX_CHARACTERS:
                raise UserError(
                    f"{name}, document {number}: it is longer than the limit of {MAX_CHARACTERS:,} ids. "
                    "Move the .idx away to read the ids as one stream."
                )
            yield TokenRecord(take(stream, name, dtype, count), f"{name}, document {number}")
    require_end(stream, name, "its .idx")


def _read_header(stream: io.BufferedReader, name: str) -> tuple[np.dtype, int, int]:
    """Returns the type of the ids, the number of sequences and the number of document boundaries."""
    header = take(stream, name, np.dtype("u1"), _HEADER.size)
    magic, version, code, sequences, boundaries = _HEADER.unpack(header.tobytes())
    if magic != _MAGIC or version != 1 or code not in _DTYPES:
        raise UserError(
            f"{name} is not an index of token ids as Megatron writes it with `mmap`. "
            "Move it away to read the ids as one stream."
        )
    return np.dtype(_DTYPES[code]), sequences, boundaries


def _numbers(stream: io.BufferedReader, name: str, dtype: str, count: int) -> Iterator[int]:
    return chain.from_iterable(chunk.tolist() for chunk in chunks(stream, name, np.dtype(dtype), count))
