"""Other formats are often named `.txt`. Read as plain text, their syntax would be trained on."""

import csv
import re
from collections import Counter
from itertools import dropwhile

from duo_scale.config.source import Source
from duo_scale.data.sources.errors import MAX_CHARACTERS, option, refusal
from duo_scale.data.sources.tables import DELIMITERS
from duo_scale.old_formats import packing_v1

_JSON_OPENING = re.compile(r'\s*(\[\s*)?\{\s*("[^"]*"\s*:|$)|\s*\[\s*$')
_PLACEHOLDER = re.compile(r"\s*<(!doctype html|html)|version https://git-lfs", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*")
_NAME = re.compile(r"\s*\w+\s*")
# What follows a comma in prose: a space, or the rest of a number such as 1,000.
_PROSE = re.compile(r" |\d{3}\b\D")


def refuse_other_formats(sample: list[str], name: str, source: Source) -> None:
    """Judges a file by a sample of its first lines."""
    opening = list(dropwhile(lambda line: not line.strip(), sample))
    if not opening:
        return
    line = opening[0]
    if _PLACEHOLDER.match(line):
        cause = "this looks like a web page or a Git LFS pointer, not the text. Fetch the file itself"
    elif _JSON_OPENING.match(line):
        kind = "jsonl" if line.rstrip().endswith("}") else "json"
        cause = f"this is named like plain text but looks like JSON. Pass `--format {kind}`"
    elif packing_v1.takes_lookalikes_for_text(source):
        return
    elif _is_fasta(opening):
        cause = "this is named like plain text but looks like FASTA. Pass `--format fasta`"
    elif found := [mark for mark in source.delimiter or DELIMITERS if _is_table(opening, mark, source)]:
        kind = "tsv" if "\t" in found else "csv"
        cause = f"this is named like plain text but looks like a table. Pass `--format {kind}` and `--column`"
    else:
        return
    number = len(sample) - len(opening) + 1
    raise refusal(name, number, f"{cause} or, to read it as it is, pass {option('format', 'text')}.")


def _is_fasta(lines: list[str]) -> bool:
    residues = "".join(line.strip() for line in lines if not line.startswith((">", ";")))
    is_sequence = re.fullmatch(r"[A-Z*.-]{4,}|[A-Za-z*.-]{40,}", residues)
    return lines[0].startswith(">") and bool(is_sequence)


def _is_table(lines: list[str], delimiter: str, source: Source) -> bool:
    rows = _rows(lines, delimiter)
    if not rows:
        return False
    if len(rows[0]) > 1 and _is_described(rows[0], source):
        return True
    # Most rows are equally wide. A title, a total or a broken row may not be.
    ((width, count),) = Counter(map(len, rows)).most_common(1)
    header, *body = (row for row in rows if len(row) == width)
    if 3 * count < 2 * len(rows) or not body or sum(bool(cell.strip()) for cell in header) < 2:
        return False
    if any(_holds_numbers(name, cells) for name, *cells in zip(header, *body, strict=True)):
        return True
    # Prose has few tabs, and a space after its other marks.
    like_prose = sum(any(map(_PROSE.match, row[1:])) for row in (header, *body))
    if delimiter == "\t" or 2 * like_prose < count:
        return count >= 3
    has_names = all(map(_NAME.fullmatch, header))
    return has_names and (count >= 10 or _has_wanted_names(header, source))


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    # Without the padding, `1, "a, b"` would have three fields.
    unpadded = (
        line.replace(f'{delimiter} "', f'{delimiter}"') if line[-1:] == '"' else line for line in lines
    )
    csv.field_size_limit(2 * MAX_CHARACTERS)
    rows = csv.reader(
        unpadded, delimiter=delimiter, quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    )
    return [row for row in rows if "".join(row).strip()]


def _is_described(first: list[str], source: Source) -> bool:
    """Returns whether the reading options are those of a table, or name the columns that this row has."""
    if source.delimiter or source.header is not None or any(map(str.isdecimal, source.columns)):
        return True
    # "Text, images and sound" is prose, unless that column was asked for.
    may_be_prose = not source.columns and any(map(_PROSE.match, first[1:]))
    return _has_wanted_names(first, source) and not may_be_prose


def _has_wanted_names(header: list[str], source: Source) -> bool:
    names = {cell.strip(' "').casefold() for cell in header}
    return all(column.casefold() in names for column in source.columns or ["text"])


def _holds_numbers(name: str, cells: list[str]) -> bool:
    return not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, cells))
