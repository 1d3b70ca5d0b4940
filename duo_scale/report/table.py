"""What a table holds, whichever file it is written to. `formatting` makes the text of its cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Span(NamedTuple):
    """A piece of plain text with a style. Each renderer escapes it."""

    text: str
    # CSS classes. Markdown and LaTeX know only "strong", and those that start with "tag".
    style: str = ""
    # These follow strong text in small print.
    details: Sequence[str] = ()
    # The anchor of a place on the page.
    link: str = ""


class Cell(NamedTuple):
    """One cell of a table. Its width and height count the columns and rows that it covers."""

    spans: Sequence[Span]
    style: str = ""
    tooltip: str = ""
    width: int = 1
    # Its line in the CSV, if it has one.
    data: Mapping[str, Any] | None = None
    # This is 0 if it repeats the cell above, which then covers it on the page.
    height: int = 1


class TableRow:
    """One row of a table. Neighbouring rows with the same `group` stand under it as a heading."""

    def __init__(self, *cells: Cell | Span | str, group: str = "", style: str = "") -> None:
        self.cells = [_as_cell(cell) for cell in cells]
        self.group = group
        self.style = style


@dataclass(frozen=True)
class Table:
    """A table, with the text that stands above and below it."""

    header: Sequence[str]
    rows: Sequence[TableRow]
    title: str = ""
    introduction: str = ""
    note: str = ""
    # Each pair says why figures are not comparable with the paper's, and which figures: "" means all.
    caveats: Sequence[tuple[str, str]] = ()
    style: str = ""
    # Its number in the paper, if the paper prints this table.
    number: int | None = None

    @property
    def caveat_texts(self) -> list[str]:
        """Returns each caveat as one line of text."""
        return [f"{reason} — {where}" if where else reason for reason, where in self.caveats]


def _as_cell(content: Cell | Span | str) -> Cell:
    if isinstance(content, str):
        return Cell([Span(content)])
    if isinstance(content, Span):
        return Cell([content])
    return content
