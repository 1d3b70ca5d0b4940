"""Progress reports, and their wording for logs and terminals."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta


@dataclass(frozen=True)
class Progress:
    """How much of a task is done."""

    task: str
    done: float
    total: float
    # Printed as given, for instance {"loss": "3.21", "tokens/s": "12,000"}.
    figures: dict[str, str] = field(default_factory=dict)


ProgressSink = Callable[[Progress], None]


def to_both(first: ProgressSink, second: ProgressSink) -> ProgressSink:
    """Returns a sink that passes each report to both of these."""

    def report(progress: Progress) -> None:
        first(progress)
        second(progress)

    return report


def ignore_progress(progress: Progress) -> None:
    """Discards a progress report."""


@dataclass
class _TimeEstimate:
    """Estimates the time left. It starts at the first advance, to leave out start-up and resumed work."""

    last_done: float
    last_line: float
    # The time of the first advance, and how much was done then.
    origin: tuple[float, float] | None = None

    def time_left(self, progress: Progress) -> str:
        # Going backwards means a restart, perhaps on other hardware.
        if progress.done < self.last_done:
            self.origin = None
        elif self.origin is None and progress.done > self.last_done:
            self.origin = time.monotonic(), progress.done
        self.last_done = progress.done
        if self.origin is None:
            return ""
        started, done_at_start = self.origin
        if not done_at_start < progress.done < progress.total:
            return ""
        seconds_per_unit = (time.monotonic() - started) / (progress.done - done_at_start)
        return f"{timedelta(seconds=round(seconds_per_unit * (progress.total - progress.done)))} left"


class ProgressFormatter:
    """Formats progress as text, with the time left, and limits how often a log gets a line."""

    def __init__(self, seconds_between_lines: float) -> None:
        self._interval = seconds_between_lines
        self._estimates: dict[str, _TimeEstimate] = {}

    def _estimate(self, progress: Progress) -> _TimeEstimate:
        return self._estimates.setdefault(progress.task, _TimeEstimate(progress.done, time.monotonic()))

    def details(self, progress: Progress) -> str:
        figures = [f"{name} {value}" for name, value in progress.figures.items()]
        return "  ".join([*figures, self._estimate(progress).time_left(progress)]).strip()

    def line(self, progress: Progress) -> str:
        share = "done" if progress.done >= progress.total else f"{progress.done / progress.total:.0%}"
        return f"{progress.task}: {share}  {self.details(progress)}".strip()

    def is_due(self, progress: Progress) -> bool:
        """Says whether a log should get a line now."""
        estimate = self._estimate(progress)
        if progress.done < progress.total and time.monotonic() - estimate.last_line < self._interval:
            return False
        estimate.last_line = time.monotonic()
        return True
