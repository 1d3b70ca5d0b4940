"""Running a case in a fresh process, so that its peak memory is its own."""

import contextlib
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from duo_scale.runtime.processes import follow_parent

Figures = dict[str, float]


def peak_bytes(process: int | str = "self") -> int:
    """Returns a process's peak resident memory. getrusage would start from the peak of its parent."""
    found = re.search(r"VmHWM:\s*([0-9]+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def reset_peak() -> None:
    """Restarts this process's peak from what is resident now, unless the kernel refuses."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def isolated(case: Callable[..., Figures], *arguments: Any) -> Figures:
    """Calls `case` in a fresh process, and returns its figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), follow_parent) as process:
        return process.submit(case, *arguments).result()
