"""The command `bench`."""

import logging
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

from typer import Option

from duo_scale.cli import options as o
from duo_scale.runtime.display import display

log = logging.getLogger(__name__)


class Case(StrEnum):
    curriculum_step = "curriculum_step"
    dcd_step = "dcd_step"
    sampling = "sampling"
    nucleus = "nucleus"
    psi = "psi"
    latents = "latents"
    memory = "memory"
    host = "host"
    loop = "loop"
    report = "report"
    data = "data"
    requests = "requests"


_ON_THE_ROOT = Case.data, Case.requests


def _command(arguments: list[str]) -> None:
    """Runs another duo-scale command in this process, for the cases that measure a whole command."""
    from duo_scale.cli.main import app

    app(arguments, standalone_mode=False)


def bench(
    case: Annotated[
        list[Case] | None, Option(help="Repeatable.", show_default="all but data and requests")
    ] = None,
    rows: Annotated[
        int | None, Option(min=1, help="The batch, in rows of 1024 tokens.", show_default="2, or 16 on a GPU")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Timings to take the median of.")] = 3,
    megabytes: Annotated[
        int, Option(min=1, help="data: the smaller of two texts. The other is ten times it.")
    ] = 50,
    tokenizer: Annotated[
        str, Option(metavar="NAME", help="data: a Hugging Face name, folder or file.")
    ] = "openai-community/gpt2",
    entries: Annotated[int, Option(min=550, help="requests, report: the journals' entries.")] = 20_000,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Time training and sampling against their dense forms, or measure the root (--case data, requests)."""
    from duo_scale.data.tokenizer import load_pretrained
    from duo_scale.runtime.hardware import choose_device
    from duo_scale.tools.bench import data_cases, loop_case, model_cases, report_case, request_case
    from duo_scale.tools.bench.measure import Figures, isolated
    from duo_scale.tools.bench.setup import ROWS, Setup

    device = choose_device("auto")
    setup = Setup(device, rows or ROWS[device], repeats)

    def measure(name: str) -> Iterator[tuple[str, Figures]]:
        if name == Case.data:
            store = o.open_registry(root).root
            store.check(writable=True)
            yield from data_cases.run(store, load_pretrained(tokenizer), megabytes)
        elif name == Case.report:
            yield name, report_case.run(entries, _command)
        elif name == Case.requests:
            yield from request_case.run(o.open_registry(root).root, entries, _command)
        elif name == Case.loop:
            yield name, isolated(loop_case.loop, device)
        else:
            yield name, model_cases.CASES[name](setup)

    by_default = [known for known in Case if known not in _ON_THE_ROOT]
    cases: dict[str, Figures] = {}
    with display():
        for chosen in dict.fromkeys(case or by_default):
            log.info("Measuring %s on the %s.", chosen, "GPU" if device == "cuda" else "CPU")
            for name, figures in measure(chosen.value):
                cases[name] = figures
                # Logged at once, as a later case may fail.
                log.info("%s: %s", name, ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
    lines = [
        (name, figure, f"{value:,.0f}" if abs(value) >= 500 else f"{value:.4g}")
        for name, figures in cases.items()
        for figure, value in figures.items()
    ]
    o.emit(
        as_json,
        {"device": device, "precision": setup.numerics.precision, "rows": setup.rows, "cases": cases},
        o.table(("case", "figure", "value"), lines),
    )
