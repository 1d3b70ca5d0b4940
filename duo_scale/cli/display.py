"""Progress on standard error: bars on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars
from rich.table import Column

from duo_scale.runtime.progress import Progress, ProgressSink

_SECONDS_BETWEEN_LINES = 10


@dataclass
class _Clock:
    """Timed from the first advance, so neither start-up nor a resumed share flatters the estimate."""

    first_done: float
    origin: tuple[float, float] | None = None
    printed: float = 0

    def time_left(self, progress: Progress) -> str:
        if self.origin is None and progress.done > self.first_done:
            self.origin = time.monotonic(), progress.done
        if self.origin is None or progress.done <= self.origin[1] or progress.done >= progress.total:
            return ""
        pace = (time.monotonic() - self.origin[0]) / (progress.done - self.origin[1])
        return f"{timedelta(seconds=round(pace * (progress.total - progress.done)))} left"


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(
            stderr=True, force_terminal=sys.stderr.isatty(), markup=False, highlight=False
        )
        self._clocks: dict[str, _Clock] = {}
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
        self._say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")

    def _say(self, text: str, style: str = "") -> None:
        stamp = "" if self._interactive else time.strftime("%H:%M:%S ")
        self._console.print(stamp + text, style=style, soft_wrap=True, emoji=False)

    def show(self, progress: Progress) -> None:
        clock = self._clocks.setdefault(progress.task, _Clock(progress.done, printed=time.monotonic()))
        figures = [f"{name} {value}" for name, value in progress.figures.items()]
        text = "  ".join([*figures, clock.time_left(progress)]).strip()
        if progress.done >= progress.total:
            if progress.task in self._shown:
                self._bars.remove_task(self._shown.pop(progress.task))
            self._say(f"{progress.task}: done  {text}".strip())
        elif self._interactive:
            self._bars.start()
            if progress.task not in self._shown:
                self._shown[progress.task] = self._bars.add_task(progress.task, text="")
            self._bars.update(
                self._shown[progress.task], completed=progress.done, total=progress.total, text=text
            )
        elif time.monotonic() - clock.printed >= _SECONDS_BETWEEN_LINES:
            clock.printed = time.monotonic()
            self._say(f"{progress.task}: {progress.done / progress.total:.0%}  {text}".strip())

    def close(self) -> None:
        if self._interactive:
            self._bars.stop()
        super().close()


@contextlib.contextmanager
def display() -> Iterator[ProgressSink]:
    """Shows progress and the package's log. Nothing inside may print to standard output."""
    handler, logger = _Display(), logging.getLogger("duo_scale")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield handler.show
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
        handler.close()
