"""The entry point. Commands import what they need themselves, so that --help is quick."""

import os
import sys
from typing import Annotated

import typer

from duo_scale.cli import (
    bench_command,
    compare_command,
    convert_commands,
    doctor_command,
    evaluate_command,
    launch_commands,
    plan_command,
    prepare_command,
    registry_commands,
    report_command,
    sample_commands,
    score_commands,
    sweep_commands,
    train_commands,
)
from duo_scale.config.environment import redact
from duo_scale.errors import DuoScaleError, StoppedError, WorkerLostError
from duo_scale.runtime.display import printable
from duo_scale.runtime.processes import skip_finalization, torchrun_rank
from duo_scale.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train, distil and evaluate Duo diffusion language models."""


for command in (
    train_commands.reproduce,
    plan_command.plan,
    doctor_command.doctor,
    prepare_command.prepare,
    train_commands.train,
    train_commands.distill,
    sweep_commands.sweep,
    evaluate_command.evaluate,
    compare_command.compare,
    sample_commands.sample,
    sample_commands.judge,
    score_commands.score,
    score_commands.lm_eval,
    report_command.report,
    sweep_commands.tensorboard,
    launch_commands.status,
    launch_commands.logs,
    launch_commands.cancel,
    bench_command.bench,
):
    app.command()(command)
app.command("import")(convert_commands.import_)
app.command()(convert_commands.export)
app.command(hidden=True)(launch_commands.attend)
app.command(hidden=True)(launch_commands.slurm_job)
app.add_typer(registry_commands.registry_app, name="registry")


def _run() -> None:
    """Runs the command. Under torchrun only rank 0 does, and the other ranks serve as its workers."""
    rank = torchrun_rank()
    if rank is None:
        app(prog_name="duo-scale")
        return
    from duo_scale.backends import torchrun

    if rank:
        torchrun.follow()
        return
    try:
        app(prog_name="duo-scale")
    finally:
        torchrun.dismiss()


def main() -> None:
    # Libraries' usage reports, and their advice on matters the user did not ask about.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        _run()
    except DuoScaleError as error:
        can_go_on = isinstance(error, StoppedError | WorkerLostError)
        advice = "; run the same command to go on" if can_go_on else ""
        print(printable(redact(f"duo-scale: {error}{advice}")), file=sys.stderr)
        sys.exit(error.exit_code)


def run_as_program() -> None:
    """Runs `main`, and has the process end with the command's status whatever threads remain."""
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, int):
            skip_finalization(stop.code)
        raise
    except Exception:
        skip_finalization(1)
        raise
    skip_finalization(0)
