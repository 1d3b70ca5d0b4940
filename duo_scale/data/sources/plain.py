"""Plain text: a document is a line, a paragraph or a file."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from duo_scale.config.source import Source
from duo_scale.data.sources.refusals import MAX_CHARACTERS, option, refusal, too_long

_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*("[^"]*"\s*:|$)|\s*\[\s*$')
_PLACEHOLDER = re.compile(r"\s*<(!doctype html|html)|version https://git-lfs", re.IGNORECASE)


def read_plain(lines: Iterator[str], name: str, source: Source) -> Iterator[str]:
    if source.format is None:
        opening = []
        for line in islice(lines, 100):
            opening.append(line)
            if line.strip():
                _refuse_other_formats(line, len(opening), name, source)
                break
        lines = chain(opening, lines)
    if source.documents == "line":
        return lines
    return _join(lines, name, source.documents)


def _join(lines: Iterator[str], name: str, unit: str) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for number, line in enumerate(lines, 1):
        if line.strip() or (held and unit == "file"):
            held.append(line)
            size += len(line) + 1
            if size > MAX_CHARACTERS + 1:
                fix = f"Split it, for instance with {option('documents', 'line')}."
                raise refusal(name, number + 1 - len(held), too_long(f"the {unit}", fix))
        elif held:
            yield "\n".join(held)
            held, size = [], 0
    while held and not held[-1].strip():
        held.pop()
    if held or unit == "file":
        yield "\n".join(held)


def _refuse_other_formats(line: str, number: int, name: str, source: Source) -> None:
    """Other formats are often named `.txt`; read as text, their syntax would be trained on."""
    if _PLACEHOLDER.match(line):
        cause = "this looks like a web page or a Git LFS pointer, not the text. Fetch the file itself"
    elif _JSON_OPENING.match(line):
        cause = "this is named like plain text but looks like JSON. Pass `--format jsonl`"
    elif _is_table_row(line, source):
        kind = "tsv" if "\t" in line else "csv"
        cause = f"this is named like plain text but looks like a table. Pass `--format {kind}`"
    else:
        return
    raise refusal(name, number, f"{cause} or, to read it as it is, pass {option('format', 'text')}.")


def _is_table_row(line: str, source: Source) -> bool:
    cells = line.split(source.delimiter) if source.delimiter else re.split(r"[,;\t|]", line)
    if len(cells) < 2:
        return False
    if source.delimiter or source.header is not None or any(map(str.isdecimal, source.columns)):
        return True
    # Prose has a space after its commas, so a default of `text` is matched without trimming spaces.
    names = {cell.strip(' "' if source.columns else '"').casefold() for cell in cells}
    return all(column.casefold() in names for column in source.columns or ["text"])
