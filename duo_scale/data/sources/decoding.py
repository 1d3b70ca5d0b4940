"""Bytes to lines of text."""

import io
import json
from collections.abc import Iterator

from duo_scale.data.sources.errors import MAX_BLANK_LINES, MAX_CHARACTERS, option, refusal, too_long
from duo_scale.data.sources.records import LONGEST_WHOLE, Fragment

_ENCODING_ADVICE = (
    f"Save the file as UTF-8, or name its encoding, as in {option('encoding', 'cp1252')} or, "
    "for UTF-16 without a byte-order mark, `--encoding utf-16-le`."
)


def marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that a byte-order mark declares. The library's other answers are only guesses."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def decode(stream: io.BufferedReader, name: str, encoding: str | None, most: int) -> Iterator[str]:
    """Yields lines with their line feeds, and the longer ones in pieces of `most` characters."""
    marked = marked_encoding(stream.peek())
    text = io.TextIOWrapper(stream, marked or encoding or "utf-8")
    number = 1
    blank = 0
    try:
        while line := text.readline(most):
            if "\0" in line:
                raise refusal(
                    name, number, f"there is a NUL character, which is not text. {_ENCODING_ADVICE}"
                )
            blank = blank + 1 if line.isspace() else 0
            if blank > MAX_BLANK_LINES:
                raise refusal(name, number, f"over {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")
            yield line
            if line.endswith("\n"):
                number += 1
    except UnicodeDecodeError as error:
        # The decoder reads ahead, so the bad byte may lie some lines further on. The dot stands for it.
        before = error.object[: error.start].decode(error.encoding, "replace")
        number += len(f"{before}.".splitlines()) - 1
        culprit = " ".join(f"0x{byte:02x}" for byte in error.object[error.start : error.end])
        fix = (
            "Its byte-order mark declares that encoding, so the file is damaged."
            if marked
            else _ENCODING_ADVICE
        )
        raise refusal(name, number, f"byte {culprit} is not valid {text.encoding.upper()}. {fix}") from None
    except UnicodeError as error:
        raise refusal(name, number, f"{error}. {_ENCODING_ADVICE}") from None


def read_lines(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    """Yields lines without their endings. Form feeds and Unicode's separators are text, not endings."""
    for number, line in enumerate(decode(stream, name, encoding, MAX_CHARACTERS + 1), 1):
        if len(line := line.removesuffix("\n")) > MAX_CHARACTERS:
            raise refusal(name, number, too_long("the line"))
        yield line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.


def read_long_lines(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    """Yields lines of any length without their endings. All but the end of a long one comes as Fragments."""
    is_open = False
    for piece in decode(stream, name, encoding, LONGEST_WHOLE):
        text = piece.removesuffix("\n")
        if not is_open:
            text = text.removeprefix("\ufeff")
        is_open = len(piece) == LONGEST_WHOLE and piece[-1] != "\n"
        yield Fragment(text) if is_open else text
    if is_open:
        yield ""
