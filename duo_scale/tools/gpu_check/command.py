"""The acceptance test's options, its parts in their order, and the file that it leaves."""

import functools
import math
import sys
import tempfile
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from duo_scale.data.sources.builtin import PYTHON_DOCS
from duo_scale.errors import DuoScaleError, UserError
from duo_scale.storage.records import now
from duo_scale.storage.store import open_store
from duo_scale.tools.gpu_check import machine, runs, speed
from duo_scale.tools.gpu_check.parts import Check, Measurement, run_together
from duo_scale.tools.gpu_check.record import CheckResult, GpuCheck, Machine, Speed
from duo_scale.tools.gpu_check.summary import summarise
from duo_scale.version import code_version

_ROWS = (8, 16, 64)


class PartName(StrEnum):
    kernels = "kernels"
    steps = "steps"
    reproduce = "reproduce"
    ranks = "ranks"
    speed = "speed"


def _stages(data: str, rows: list[int]) -> list[list[Check]]:
    """Returns the parts in stages. Those of one stage run side by side.

    With one GPU, the time limits add up to less than 8 minutes.
    """
    return [
        [Check("machine", machine.describe, 30)],
        [
            Check("kernels", machine.check_kernels, 270),
            Check("steps", machine.check_steps, 270),
            Check("reproduce", functools.partial(runs.reproduce, data), 270),
        ],
        [Check("ranks", functools.partial(runs.compare_ranks, data), 180)],
        # Nothing else may use the GPUs while they are timed.
        [Check("speed", functools.partial(speed.time_steps, rows), 160)],
    ]


def gpu_check(
    data: Annotated[str, Option(metavar="URL", help="The text to train on.")] = PYTHON_DOCS,
    rows: Annotated[
        list[int] | None,
        Option(min=1, help="Time steps of this many rows a GPU. Repeatable.", show_default="8, 16 and 64"),
    ] = None,
    part: Annotated[
        list[PartName] | None, Option(help="Run only this part. Repeatable.", show_default="all")
    ] = None,
    patience: Annotated[float, Option(help="Multiply every part's time limit by this.")] = 1,
    out: Annotated[Path, Option(dir_okay=False, help="The JSON file to leave.")] = Path("gpu-check.json"),
) -> None:
    """Prove this machine: tests, a real run that is killed and resumed, and timings, on every visible GPU."""
    if not 0 < patience < math.inf:
        raise UserError("--patience multiplies the time limits: give a number above 0, such as 2")
    _require_replaceable(out)
    folder = open_store(str(out.parent))
    folder.check(writable=True)
    wanted = {"machine", *(part or PartName)}
    stages = [
        [replace(check, seconds=patience * check.seconds) for check in stage if check.name in wanted]
        for stage in _stages(data, rows or list(_ROWS))
    ]
    check = _run(stages)
    folder.write(out.name, check.encode())
    print(summarise(check, str(out)), flush=True)
    if not check.passed:
        raise typer.Exit(1)


def _require_replaceable(out: Path) -> None:
    """Raises UserError if `out` exists and is anything but the file of an earlier check."""
    try:
        if out.exists():
            GpuCheck.decode(out.read_bytes(), str(out))
    except DuoScaleError:
        raise UserError(
            f"{out} is not the file of an earlier check, so it stays; give another --out"
        ) from None


def _run(stages: list[list[Check]]) -> GpuCheck:
    started = time.monotonic()
    results: list[CheckResult] = []
    measurements: list[Measurement] = []
    for stage in filter(None, stages):
        print(f"Checking: {', '.join(check.name for check in stage)}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="duo-scale-check-", ignore_cleanup_errors=True) as scratch:
            results += run_together(stage, Path(scratch), measurements.append)
    machines = [found for found in measurements if isinstance(found, Machine)]
    # Each report of the speed also holds the timings of those before it.
    speeds = [found for found in measurements if isinstance(found, Speed)]
    return GpuCheck(
        created=now(),
        code_version=code_version(),
        passed=all(result.outcome in ("passed", "not tried") for result in results),
        seconds=time.monotonic() - started,
        machine=machines[0] if machines else None,
        parts=results,
        speed=speeds[-1] if speeds else None,
    )
