"""Plain text: a document is a line, a paragraph or a file."""

from collections.abc import Iterator
from itertools import chain, islice

from duo_scale.config.source import Source
from duo_scale.data.sources.errors import MAX_CHARACTERS, option, refusal, too_long
from duo_scale.data.sources.lookalikes import refuse_other_formats

_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 2**18


def read_plain(lines: Iterator[str], name: str, source: Source) -> Iterator[str]:
    if source.format is None:
        sample = _sample(lines)
        refuse_other_formats(sample, name, source)
        lines = chain(sample, lines)
    if source.documents == "line":
        return lines
    return _join(lines, name, source.documents)


def _sample(lines: Iterator[str]) -> list[str]:
    sample = []
    size = 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _join(lines: Iterator[str], name: str, unit: str) -> Iterator[str]:
    """Joins lines into documents. `unit` says whether each is a paragraph or the whole file."""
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
            held = []
            size = 0
    while held and not held[-1].strip():
        held.pop()
    if held or unit == "file":
        yield "\n".join(held)
