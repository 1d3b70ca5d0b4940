"""Progress on standard error: bars on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars
from rich.table import Column

from duo_scale.runtime.progress import Progress, ProgressFormatter, ProgressSink

_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Escapes control characters, which sampled text and file names may hold and a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lays the cells out as plain text, in columns that are aligned on the left."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class _Display(logging.Handler):
    """A log handler that also draws progress, so that the two do not overwrite each other."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(
            stderr=True,
            force_terminal=sys.stderr.isatty(),
            force_jupyter=False,
            markup=False,
            highlight=False,
        )
        self._formatter = ProgressFormatter(_SECONDS_BETWEEN_LINES)
        self._shown: dict[str, TaskID] = {}
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[text]}", markup=False, table_column=Column(overflow="fold")),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._interactive = self._console.is_interactive

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        self._print(record.getMessage(), style, is_stamped=getattr(record, "is_stamped", False))

    def _print(self, text: str, style: str = "", is_stamped: bool = False) -> None:
        stamp = "" if self._interactive or is_stamped else time.strftime("%Y-%m-%d %H:%M:%S ")
        self._console.print(stamp + printable(text), style=style, soft_wrap=True, emoji=False)

    def show(self, progress: Progress) -> None:
        if self._interactive and progress.done < progress.total:
            self._bars.start()
            if progress.task not in self._shown:
                self._shown[progress.task] = self._bars.add_task(progress.task, text="")
            text = self._formatter.details(progress)
            self._bars.update(
                self._shown[progress.task], completed=progress.done, total=progress.total, text=text
            )
        elif self._formatter.is_due(progress):
            if progress.task in self._shown:
                self._bars.remove_task(self._shown.pop(progress.task))
            self._print(self._formatter.line(progress))

    def close(self) -> None:
        if self._interactive:
            self._bars.stop()
        super().close()


@contextlib.contextmanager
def display() -> Iterator[ProgressSink]:
    """Shows progress and the package's log. Nothing inside may print to standard output."""
    handler = _Display()
    logger = logging.getLogger("duo_scale")
    level = logger.level
    propagates = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield handler.show
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
        handler.close()
