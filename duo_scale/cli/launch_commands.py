"""The commands `status`, `logs` and `cancel`, and the hidden commands that a scheduler's jobs run."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.errors import UserError
from duo_scale.runtime.display import display

if TYPE_CHECKING:
    from duo_scale.backends.status import Status
    from duo_scale.registry.launches import Launch
    from duo_scale.storage.store import Store

RunOrLaunch = Annotated[str | None, Argument(metavar="[RUN|LAUNCH]", show_default=False)]

_SECONDS_TO_SAVE = 600
_LIVE_STEP = re.compile(r"(train|distill) (\S+): \S+  step (\d+)/\d+ ?")


def _describe(launch: "Launch", status: "Status") -> dict[str, Any]:
    submission = launch.submission()
    return {
        "launch": launch.id,
        **launch.record.model_dump(include={"title", "backend", "created", "runs"}),
        "state": status.state,
        "detail": status.detail,
        "jobs": submission.jobs if submission else {},
    }


def _launch_table(launches: list[dict[str, Any]]) -> str:
    rows = []
    for launch in launches:
        detail = launch["detail"].partition("\n")[0]
        rows.append((launch["launch"], launch["title"], launch["backend"], launch["state"], detail))
    return o.table(("launch", "command", "on", "state", ""), rows)


def _progress_text(run: dict[str, Any], launches: list[dict[str, Any]]) -> str:
    """Returns STEP/LAST. A launch's reported step is a few seconds old, so a checkpoint may be ahead."""
    step = run["step"]
    for launch in launches:
        found = _LIVE_STEP.search(launch["detail"])
        if launch["state"] == "running" and found and found[2] == run["run"]:
            step = max(step, int(found[3]))
    text = f"{step}/{run['last_step']}"
    if step > run["step"]:
        text += f" (saved at {run['step']})"
    return text


def _students_table(students: list[dict[str, Any]]) -> str:
    keys = "sample_nll", "teacher_sample_nll", "sample_entropy", "teacher_sample_entropy"
    rows = [(student["run"], *(o.figure(student[key]) for key in keys)) for student in students]
    return o.table(("student", "score of samples", "teacher's", "entropy", "teacher's"), rows)


def status(runs: o.Runs = None, root: o.Root = None, as_json: o.Json = False) -> None:
    """Show how far each run has come, and what is running, queued or has failed."""
    from duo_scale.backends.watching import current_launches
    from duo_scale.registry.summary import summarize_run

    with display():
        registry = o.open_registry(root)
        current = list(current_launches(registry.root))
        if runs:
            current = [(launch, state) for launch, state in current if any(map(launch.is_named, runs))]
            launched = {name for name in runs if any(launch.is_named(name) for launch, _ in current)}
            # A run that is only queued has no record yet.
            shown = [registry.get(name) for name in runs if registry.find(name) or name not in launched]
        else:
            shown = registry.readable_runs()
        summaries = [summarize_run(run) for run in shown]
        launches = [_describe(launch, state) for launch, state in current]
    rows = [
        (
            summary["run"],
            summary["state"],
            _progress_text(summary, launches),
            o.figure(summary["loss"]),
            o.figure(summary["validation_nll"]),
            summary["updated"],
        )
        for summary in summaries
    ]
    tables = []
    if rows:
        tables.append(o.table(("run", "state", "step", "loss", "bound", "updated"), rows))
    if students := [summary for summary in summaries if summary["sample_nll"] is not None]:
        tables.append(_students_table(students))
    if launches:
        # A run's step is shown once, in its own row.
        stepless = [{**launch, "detail": _LIVE_STEP.sub(r"\1 \2:", launch["detail"])} for launch in launches]
        tables.append(_launch_table(stepless))
    if failed := [launch["launch"] for launch in launches if launch["state"] == "failed"]:
        tables.append(f"For all of a failure's log and traceback, run `duo-scale logs {failed[-1]}`.")
    warnings = [f"Warning: {warning}." for summary in summaries for warning in summary["warnings"]]
    if warnings:
        tables.append("\n".join(warnings))
    text = "\n\n".join(tables) or (
        f"There are no runs in {registry.root.url}. A job that was handed to `ray job submit` shows here "
        "once Ray has started it."
    )
    o.emit(as_json, {"runs": summaries, "launches": launches}, text)


def _launches_named(root: "Store", name: str | None) -> list["Launch"]:
    """Returns the launches of that id or run, or all of them, with the newest first."""
    from duo_scale.registry.launches import Launch

    launches = [launch for launch in Launch.newest_first(root) if name is None or launch.is_named(name)]
    if not launches:
        subject = "nothing has been launched" if name is None else f"no launch has to do with {name!r}"
        raise UserError(f"{subject} in {root.url}; check --root, or see `duo-scale status`")
    return launches


def logs(
    name: RunOrLaunch = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the launch ends.")] = False,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Print the log of a launch: by default the latest, or the latest that trained RUN."""
    from duo_scale.backends import watching
    from duo_scale.backends.slurm.status import job_output

    launches = _launches_named(o.open_registry(root).root, name)
    that_trained_it = [launch for launch in launches if name in launch.record.runs]
    launch = (that_trained_it or launches)[0]
    end = watching.follow(launch, lambda line: o.emit(as_json, {"line": line}, line), lambda: not follow)
    submission = launch.submission()
    output = ""
    if submission and submission.folder and end.state in ("failed", "lost"):
        output = job_output(submission)
    summary = f"Launch {launch.id} ({launch.record.title}): {end.state}. {end.detail}".strip()
    o.emit(as_json, {**_describe(launch, end), "output": output}, f"{output}\n{summary}".strip())


def cancel(
    name: RunOrLaunch = None,
    force: Annotated[
        bool, Option("--force", help="End it even if it cannot save, as when it hangs.")
    ] = False,
    root: o.Root = None,
    as_json: o.Json = False,
) -> None:
    """Save and stop a launch, and wait until it has. The name may be left out if only one is at work."""
    from duo_scale.backends import watching

    with display():
        named = _launches_named(o.open_registry(root).root, name)
        active = [launch for launch in named if not watching.status_of(launch).is_over]
        if name is None and len(active) > 1:
            listing = ", ".join(f"{launch.id} ({launch.record.title})" for launch in active)
            raise UserError(f"several launches are at work: {listing}. Name one, or a run")
        for launch in active:
            watching.cancel(launch, force)
        ends = [(launch, watching.await_cancellation(launch, _SECONDS_TO_SAVE)) for launch in active]
        launches = [_describe(launch, end) for launch, end in ends]
    is_stuck = any(end.is_active for _, end in ends)
    text = _launch_table(launches) if launches else "Nothing is running or queued."
    if is_stuck:
        text += "\nIt has not stopped yet; --force ends it unsaved."
    o.emit(as_json, {"launches": launches}, text)
    raise typer.Exit(1 if is_stuck else 0)


def attend(launch: str, root: o.Root = None) -> None:
    """Run a launch on the Ray cluster that runs this job."""
    from duo_scale.backends.ray.backend import RayBackend
    from duo_scale.config.site import Site
    from duo_scale.pipeline.requests import request_of
    from duo_scale.pipeline.run import Pipeline
    from duo_scale.registry.launches import Launch

    with display() as report:
        registry = o.open_registry(root)
        opened = Launch.open(registry.root, launch)
        Pipeline(registry, report, Site()).supervise(RayBackend(opened, Site()), request_of(opened))


def slurm_job(spec: str) -> None:
    """Prepare a launch's data, or write its report, as a job of its SLURM chain."""
    from duo_scale.backends.slurm.rank import JobSpec
    from duo_scale.pipeline.stages import run_slurm_job

    run_slurm_job(JobSpec.model_validate_json(spec))
