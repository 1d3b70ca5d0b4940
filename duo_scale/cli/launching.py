"""The options that say where work runs, and what a command prints when it only submits work."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from duo_scale.cli import options as o

if TYPE_CHECKING:
    from duo_scale.pipeline.run import Outcome
    from duo_scale.tasks.specs import Task


class BackendOption(StrEnum):
    local = "local"
    ray = "ray"
    slurm = "slurm"
    both = "ray,slurm"


_PANEL = "Where it runs"
On = Annotated[
    BackendOption | None,
    Option(
        help="ray,slurm falls back from the one to the other. Without this option, a command that trains "
        "nothing may stay on this machine, unless it is given several workers.",
        show_default="what the site has, or a private Ray",
        rich_help_panel=_PANEL,
    ),
]
Site = Annotated[
    str | None,
    Option(envvar="DUO_SCALE_SITE", metavar="FILE", help="A site profile.", rich_help_panel=_PANEL),
]
Detach = Annotated[
    bool, Option("--detach", help="Submit to SLURM or Ray's job server, and return.", rich_help_panel=_PANEL)
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the sbatch scripts, and submit nothing.", rich_help_panel=_PANEL)
]


def finished_tasks(outcome: "Outcome", as_json: bool) -> "Sequence[Task]":
    """Returns the finished tasks. After --detach or --dry-run, it prints the outcome and exits instead."""
    if (scripts := outcome.scripts) is not None:
        text = "\n\n".join(f"# ---- {name} ----\n{script}" for name, script in scripts.items())
        o.emit(as_json, {"scripts": scripts}, text or "Nothing to submit: all of it is done.")
    elif launch := outcome.launch:
        submission = launch.submission()
        o.emit(
            as_json,
            {"launch": launch.id, "jobs": submission.jobs if submission else {}},
            f"Launch {launch.id} is submitted. With the same root, `duo-scale status`, `logs --follow` "
            "and `cancel` reach it from any terminal.",
        )
    else:
        return outcome.tasks
    raise typer.Exit
