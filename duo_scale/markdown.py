"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"}


def escape(text: Any) -> str:
    """On one line, and never a link, an image, HTML or another cell. A bare address would link too."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    line = re.sub(r"[\\`*_\[\]~$#]|:(?=//)|(?<=www)\.|@(?=\D)", lambda match: "\\" + match[0], line)
    return re.sub("[&<>|]", lambda match: _ENTITIES[match[0]], line)


def grid(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already. Short lines are padded."""
    padded = [[*line, *[""] * (len(header) - len(line))] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *padded])
