"""Bytes to text: encodings, byte-order marks and line endings."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from duo_scale.data.sources.refusals import MAX_CHARACTERS, option, refusal, too_long

CHUNK_BYTES = 2**18

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NUL = (
    "there is a NUL character, so this is binary data, or UTF-16 or UTF-32 without a byte-order mark. "
    f"Remove it, or name the encoding, as in {option('encoding', 'utf-16-le')}."
)


def decode(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """The text in chunks of any length, with every line ending turned into a line feed."""
    data = stream.read(CHUNK_BYTES)
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark) or encoding or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    data, line = data[len(mark) :], 1
    while True:
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeDecodeError as error:
            before = newlines.decode(error.object[: error.start].decode(encoding, "replace"), final=True)
            raise refusal(name, line + before.count("\n"), _invalid(error, encoding, bool(mark))) from None
        except UnicodeError:  # Plain `utf-16` and `utf-32` need a mark to tell the byte order.
            cause = f"the byte order is unknown. Name it, as in {option('encoding', encoding + '-le')}."
            raise refusal(name, line, cause) from None
        if "\0" in text:
            raise refusal(name, line + text.count("\n", 0, text.index("\0")), _NUL)
        line += text.count("\n")
        yield text
        if not data:
            return
        data = stream.read(CHUNK_BYTES)


def split_lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Lines without their endings. Form feeds and Unicode's separators are text, not endings."""
    unfinished: list[str] = []
    length, number = 0, 1
    for chunk in chunks:
        # Files joined with `cat` keep their byte-order marks.
        first, *lines = chunk.replace("\n\ufeff", "\n").split("\n")
        unfinished.append(first)
        length += len(first)
        if length > MAX_CHARACTERS:
            raise refusal(name, number, too_long("the line"))
        if lines:
            yield "".join(unfinished).removeprefix("\ufeff")
            number += len(lines)
            unfinished = [lines.pop()]
            length = len(unfinished[0])
            yield from lines
    if length:
        yield "".join(unfinished).removeprefix("\ufeff")


def is_utf8_beyond_ascii(head: bytes) -> bool:
    """Whether a file starts with accented UTF-8 and no mark: an older encoding would garble it."""
    try:
        return not head.startswith(codecs.BOM_UTF8) and not codecs.utf_8_decode(head)[0].isascii()
    except UnicodeDecodeError:
        return False


def _invalid(error: UnicodeDecodeError, encoding: str, marked: bool) -> str:
    culprit = " ".join(f"0x{byte:02x}" for byte in error.object[error.start : error.end])
    cause = f"byte {culprit} is not valid {encoding.upper()} ({error.reason})."
    if marked:
        return f"{cause} Its byte-order mark declares that encoding, so the file is damaged: save it again."
    return f"{cause} Save the file as UTF-8, or name its encoding, as in {option('encoding', 'cp1252')}."
