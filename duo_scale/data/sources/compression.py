"""gzip, bzip2, xz and Zstandard, through the standard library's file objects."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from duo_scale.data.sources.errors import ALWAYS_UNPACKED, MAX_RATIO, damaged, refuse_bomb

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_STEP = 2**16
_UNUSED = 2**18  # Up to this many bytes are read but not yet unpacked.
# By first bytes, since browsers unpack a download and keep its name.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # Corpora are often packed with `zstd --long=31`.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


def decompress(stream: io.BufferedReader, name: str, size: int) -> io.BufferedReader:
    """Returns a stream's content, unpacked if it is compressed. It takes at most `size` bytes on the disk."""
    for magic, opener in _OPENERS.items():
        if re.match(magic, stream.peek()):
            return io.BufferedReader(_Checked(stream, opener, name, size))
    return stream


class _Packed:
    """Notes whether a file was read to its end: bzip2 and xz stop in silence at a frame that is damaged."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self.is_finished = False

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.is_finished = not data
        return data


class _Checked(io.RawIOBase):
    """Refuses a file that is damaged or unpacks to too much."""

    def __init__(self, stream: io.BufferedReader, opener: Callable[[Any], Any], name: str, size: int) -> None:
        self._stream = stream
        self._packed = _Packed(stream)
        self._content = opener(self._packed)
        self._name = name
        self._size = size
        self._ahead = io.BytesIO()
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._ahead.readinto(buffer):
            return count
        self._ahead = io.BytesIO()
        while chunk := self._unpack():
            self._count += self._ahead.write(chunk)
            packed = min(self._stream.tell(), self._size)
            refuse_bomb(self._name, self._count, packed)
            # Unpacking takes a moment and tokenising minutes, so read on while this may be too much.
            if not MAX_RATIO * (packed - _UNUSED) < self._count <= ALWAYS_UNPACKED:
                break
        self._ahead.seek(0)
        return self._ahead.readinto(buffer)

    def _unpack(self) -> bytes:
        try:
            chunk = self._content.read(_STEP)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise damaged(self._name, error) from error
        if len(chunk) < _STEP and not self._packed.is_finished:
            raise damaged(self._name, "what follows a frame is not another frame")
        return chunk
