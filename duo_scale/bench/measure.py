"""Running a case in a fresh process, so that its peak memory is its own."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from duo_scale.runtime.processes import follow_parent

Figures = dict[str, float]


def peak_bytes(who: int = resource.RUSAGE_SELF) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def isolated(case: Callable[..., Figures], *arguments: Any) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), follow_parent) as process:
        return process.submit(case, *arguments).result()
