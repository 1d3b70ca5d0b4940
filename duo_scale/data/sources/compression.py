"""gzip, bzip2, xz and Zstandard, recognised by content and checked to the last frame.

The libraries' file objects will not do: Zstandard's takes a truncated frame for the end, and those of bzip2
and xz silently stop at a damaged later stream.
"""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import zstandard

from duo_scale.errors import UserError

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_STEP_BYTES = 2**16


class Codec(NamedTuple):
    name: str
    magic: bytes  # A regular expression.
    decompressor: Callable[[], Any]
    # Bytes fed at once. It bounds the output of decompressors that take no limit of their own.
    step: int = _STEP_BYTES


def _zstandard_decompressor() -> Any:
    # Corpora are often packed with `zstd --long=31`.
    return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()


_CODECS = (
    Codec("gzip", rb"\x1f\x8b", lambda: zlib.decompressobj(wbits=31), step=2**14),
    Codec("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor),
    Codec("xz", rb"\xfd7zXZ\x00", lzma.LZMADecompressor),
    Codec("Zstandard", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstandard_decompressor, step=2**10),
)


def codec_of(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if re.match(codec.magic, head)), None)


def decompress(stream: IO[bytes], name: str, codec: Codec) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(_frames(stream, name, codec)))


def damaged(name: str, kind: str, cause: object) -> UserError:
    return UserError(f"{name} is damaged or truncated ({kind}: {cause}). Copy or download it again.")


def _frames(stream: IO[bytes], name: str, codec: Codec) -> Iterator[bytes]:
    frame: Any = None
    unused = b""
    while data := unused or stream.read(codec.step):
        unused = b""
        if frame is None:
            if not (data := data.lstrip(b"\0")):  # Padding between frames.
                continue
            frame = codec.decompressor()
        try:
            yield from _feed(frame, data)
        except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise damaged(name, codec.name, error) from error
        if frame.eof:
            frame, unused = None, frame.unused_data
    if frame is not None:
        raise damaged(name, codec.name, "it ends in the middle of the data")


def _feed(frame: Any, data: bytes) -> Iterator[bytes]:
    if isinstance(frame, bz2.BZ2Decompressor | lzma.LZMADecompressor):
        yield frame.decompress(data, _STEP_BYTES)
        while not frame.eof and not frame.needs_input:
            yield frame.decompress(b"", _STEP_BYTES)
    else:
        yield frame.decompress(data)


class _Chunks(io.RawIOBase):
    """An iterator of bytes as a stream."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count
