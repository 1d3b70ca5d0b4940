"""Token ids in .npy files and in flat binary files."""

import io
import math
from collections.abc import Iterator

import numpy as np

from duo_scale.data.sources.errors import MAX_CHARACTERS, damaged, option
from duo_scale.data.sources.records import TokenRecord
from duo_scale.errors import UserError

_CHUNK_IDS = 2**18
# llm.c's shards start with 256 numbers of 32 bits. The first gives the type of the ids that follow.
_HEADERS = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024


def read_npy(stream: io.BufferedReader, name: str) -> Iterator[TokenRecord]:
    """Reads a .npy file. Each row of a matrix is a document, and a vector is a flat stream of ids."""
    header = np.lib.format
    try:
        is_first_version = header.read_magic(stream) == (1, 0)
        read_header = header.read_array_header_1_0 if is_first_version else header.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise UserError(
            f"{name} was not written by numpy.save ({error}). If it holds bare ids, as np.memmap "
            f"writes them, pass {option('format', 'bin')}."
        ) from None
    sizes = [size for size in shape if size != 1]
    count = math.prod(shape)
    if dtype.kind not in "iu" or len(sizes) > 2 or (len(sizes) == 2 and sizes[1] > MAX_CHARACTERS):
        raise UserError(
            f"{name} holds {dtype} in the shape {shape}, and token ids are whole numbers in one dimension or "
            "two. Save documents of unequal length as one array, with an EOS after each."
        )
    if len(sizes) < 2 or not count:
        yield from _flat(stream, name, dtype, count)
    else:
        if by_columns:
            rows = iter(take(stream, name, dtype, count).reshape(sizes, order="F"))
        else:
            rows = (take(stream, name, dtype, sizes[1]) for _ in range(sizes[0]))
        yield from (TokenRecord(row, f"{name}, row {number}") for number, row in enumerate(rows, 1))
    require_end(stream, name, "its header")


def read_bin(
    stream: io.BufferedReader, name: str, dtype: str | None, size: int | None
) -> Iterator[TokenRecord]:
    """Reads a flat stream of ids, which may follow llm.c's header. `size` is the file's, if it is known."""
    head = stream.peek()
    count = None
    if declared := _HEADERS.get(int.from_bytes(head[:4], "little")):
        count = int(take(stream, name, np.dtype("<u4"), _HEADER_BYTES // 4)[2])
        # Scripts derived from llm.c's also put ids of 32 bits behind the header for 16.
        dtype = "uint32" if size == _HEADER_BYTES + 4 * count else declared
    elif dtype is None:
        halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2)
        # Wider ids would pass for valid ones, with zeros between them.
        if len(halves) > 1 and 16 * int(halves[:, 1].max()) <= halves[:, 0].max():
            raise UserError(
                f"the ids in {name} seem to be wider than 16 bits. Name their type, as in "
                f"{option('dtype', 'uint32')}."
            )
    yield from _flat(stream, name, np.dtype(dtype or "uint16").newbyteorder("<"), count)
    require_end(stream, name, "its header")


def _flat(stream: io.BufferedReader, name: str, dtype: np.dtype, count: int | None) -> Iterator[TokenRecord]:
    offset = 0
    for values in chunks(stream, name, dtype, count):
        yield TokenRecord(values, name, offset)
        offset += len(values)


def chunks(stream: io.BufferedReader, name: str, dtype: np.dtype, count: int | None) -> Iterator[np.ndarray]:
    """Yields exactly `count` numbers in chunks or, if `count` is None, all that are left."""
    if count is None:
        while stream.peek():
            yield take(stream, name, dtype, None)
    else:
        for start in range(0, count, _CHUNK_IDS):
            yield take(stream, name, dtype, min(_CHUNK_IDS, count - start))


def take(stream: io.BufferedReader, name: str, dtype: np.dtype, count: int | None) -> np.ndarray:
    """Reads exactly `count` numbers or, if `count` is None, up to a chunk of them."""
    content = stream.read((_CHUNK_IDS if count is None else count) * dtype.itemsize)
    if len(content) % dtype.itemsize or len(content) < (count or 0) * dtype.itemsize:
        raise damaged(name, f"read as {dtype.name}, it ends too soon")
    return np.frombuffer(content, dtype)


def require_end(stream: io.BufferedReader, name: str, listed_by: str) -> None:
    """Refuses a file that goes on after the ids that its header or index lists."""
    if stream.peek():
        raise damaged(name, f"it holds more ids than {listed_by} lists, as when files are joined with `cat`")
