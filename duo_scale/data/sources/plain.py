"""Plain text: a document is a line, a paragraph or a file."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from duo_scale.config.source import Source
from duo_scale.data.sources.refusals import MAX_CHARACTERS, option, refusal, too_long


def read_plain(lines: Iterator[str], name: str, source: Source) -> Iterator[str]:
    if source.format is None:
        first = next(lines, None)
        if first is not None:
            _refuse_records(first, name, source)
            lines = chain([first], lines)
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


def _refuse_records(first_line: str, name: str, source: Source) -> None:
    """JSON Lines and tables are often named `.txt`; read as text, their syntax would be trained on."""
    if _is_json_object(first_line):
        looks_like, suggestion = "JSON Lines", "jsonl"
    elif _is_table_row(first_line, source):
        looks_like, suggestion = "a table", "tsv" if "\t" in first_line else "csv"
    else:
        return
    fix = f"Say which it is with {option('format', suggestion)} or `--format text`."
    raise refusal(name, 1, f"this is named like plain text but looks like {looks_like}. {fix}")


def _is_json_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def _is_table_row(line: str, source: Source) -> bool:
    cells = line.split(source.delimiter) if source.delimiter else re.split(r"[,;\t|]", line)
    if len(cells) < 2:
        return False
    if source.delimiter or source.header is not None or any(map(str.isdecimal, source.columns)):
        return True
    # Prose has a space after its commas, so a default of `text` is matched without trimming spaces.
    names = {cell.strip(' "' if source.columns else '"').casefold() for cell in cells}
    return all(column.casefold() in names for column in source.columns or ["text"])
