"""Writing Markdown in which a user's text is never taken for markup."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"}


def escape(text: Any) -> str:
    """Returns the text on one line, escaped so that it cannot become a link, an image, HTML or another cell.

    Bare web and e-mail addresses are escaped too, since they would become links.
    """
    line = "".join(character if character.isprintable() else " " for character in str(text))
    line = re.sub(r"[\\`*_\[\]~$#]|:(?=//)|(?<=www)\.|@(?=\D)", lambda match: "\\" + match[0], line)
    return re.sub("[&<>|]", lambda match: _ENTITIES[match[0]], line)


def grid(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Returns a table of cells that are Markdown already. Short lines are padded with empty cells."""
    padded = [[*line, *[""] * (len(header) - len(line))] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *padded])
