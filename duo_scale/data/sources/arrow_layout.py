"""Check that Arrow data is whole, and measure it, before anything in it is unpacked.

pyarrow takes the end of a file, or zeros, for the end of a stream, and tells no size until it has unpacked a
batch. Both are in the messages' metadata, which is in FlatBuffers (Arrow's Message.fbs and File.fbs).
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

from duo_scale.data.sources.errors import ROW_BYTES

# The first bytes of an Arrow file. The streaming format, which `datasets` writes, lacks them.
ARROW_FILE = b"ARROW1"
_CONTINUATION = b"\xff" * 4
# A file has only an end-of-stream marker and padding between its last message and its footer.
_MOST_BEFORE_FOOTER = 128


def unpacked_sizes(file: IO[bytes], is_file: bool) -> Iterator[int]:
    """Yields the bytes that each batch unpacks to. Raises a ValueError if the data is not whole."""
    for message in _file_messages(file) if is_file else _stream_messages(file):
        if message.type not in ("record batch", "dictionary"):
            continue
        data = message.metadata.to_pybytes()
        batch = _follow(data, _number("<I", data, 0), 2)
        if message.type == "dictionary":
            batch = _follow(data, batch, 1)
        values = [length for length, _ in _vector(data, _follow(data, batch, 1), "<qq")]
        size = ROW_BYTES * sum(values[:1]) + sum(values)
        is_compressed = bool(_follow(data, batch, 3))
        for offset, length in _vector(data, _follow(data, batch, 2), "<qq"):
            # A compressed buffer starts with its unpacked length, or with -1 if it is stored as it is.
            if is_compressed and length:
                size += max(length, _number("<q", message.body, offset))
            else:
                size += length
        yield size


def _stream_messages(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow

    file.seek(0)
    # Before Arrow 0.15, no message began with the continuation marker.
    end = _CONTINUATION + bytes(4) if file.read(4) == _CONTINUATION else bytes(4)
    position = file.seek(0)
    while (start := file.read(len(end))) != end:
        if not any(start):
            raise ValueError("its end-of-stream marker is missing")
        file.seek(position)
        yield pyarrow.ipc.read_message(file)
        position = file.tell()
    if file.read(1):
        raise ValueError("more follows its end-of-stream marker")


def _file_messages(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow

    footer_end = file.seek(-4 - len(ARROW_FILE), io.SEEK_END)
    footer_size = _number("<i", file.read(4), 0)
    footer_start = file.seek(footer_end - footer_size)
    data = file.read(footer_size)
    footer = _number("<I", data, 0)
    blocks = [block for field in (2, 3) for block in _vector(data, _follow(data, footer, field), "<qi4xq")]
    if blocks and footer_start - max(map(sum, blocks)) > _MOST_BEFORE_FOOTER:
        raise ValueError("its index covers only a part of it, as when files are joined with `cat`")
    for offset, _, _ in blocks:
        file.seek(offset)
        yield pyarrow.ipc.read_message(file)


def _number(layout: str, data: Any, position: int) -> int:
    return struct.unpack_from(layout, data, position)[0]


def _follow(data: bytes, table: int, field: int) -> int:
    """Returns the place of the table or vector that a table's field points to, or 0 if it has none."""
    slots = table - _number("<i", data, table)
    slot = 4 + 2 * field
    offset = _number("<H", data, slots + slot) if slot < _number("<H", data, slots) else 0
    return table + offset + _number("<I", data, table + offset) if offset else 0


def _vector(data: bytes, position: int, layout: str) -> Iterator[tuple[int, ...]]:
    """Unpacks the structs of the vector at `position`. Position 0 means that there is no vector."""
    size = _number("<I", data, position) * struct.calcsize(layout) if position else 0
    return struct.iter_unpack(layout, data[position + 4 : position + 4 + size])
