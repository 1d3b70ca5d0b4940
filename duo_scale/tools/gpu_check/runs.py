"""The parts that run the real commands, as a user would, and then look at what they stored."""

import math
import re
import subprocess
import sys
import time
from pathlib import Path

from duo_scale.registry.catalog import Registry
from duo_scale.registry.results import SampleResult
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.report.page import PAGE
from duo_scale.storage.store import open_store
from duo_scale.tools.gpu_check import experiment
from duo_scale.tools.gpu_check.experiment import CURRICULUM_STEPS, NAME, STEPS, VOCABULARY
from duo_scale.tools.gpu_check.parts import CheckFailedError, Job, NotTriedError

_COMPARED_STEPS = 6
_COMPARED_FIGURES = ("loss", "grad_norm", VALIDATION_METRIC)
# bfloat16 rounds to 0.4%. A gradient that is not reduced, or is scaled wrongly, is out by far more.
_TOLERANCE = 0.02


def reproduce(data: str, job: Job) -> str:
    """Runs `reproduce`, kills it at its first checkpoint, and runs it again to the report."""
    recipe = experiment.write_recipe(job.folder, experiment.visible_workers(), data)
    arguments = "reproduce", str(recipe), "--on", "local"
    registry = _registry(job)

    command = subprocess.Popen(_command(job, *arguments))
    while not _has_checkpoint(registry):
        if command.poll() is not None:
            raise _failure(job, "reproduce", command.returncode)
        time.sleep(0.05)
    # Its workers die with it.
    command.kill()
    command.wait()

    _run(job, *arguments)
    _run(job, "registry", "verify")
    resumed = re.search(rf"Resuming {NAME} at step ([0-9]+)", job.log.read_text("utf-8", "replace"))
    if resumed is None:
        raise CheckFailedError("After the kill, the run did not resume from a checkpoint.")
    run = registry.get(NAME)
    bound = _check_training(run)
    for trained in (run, registry.get(f"{NAME}-dcd1")):
        _require(trained.finished is not None, f"{trained.name} did not finish.")
        _require(bool(trained.result_keys(SampleResult)), f"{trained.name} has no samples.")
    _require(registry.root.exists(PAGE), "There is no report.")
    assert run.finished is not None
    return (
        f"{run.finished.parameters:,} weights at length {run.record.recipe.data.length}: killed and resumed "
        f"at step {resumed[1]} of {STEPS}, distilled, sampled and reported. The bound fell from "
        f"{math.log(VOCABULARY):.1f} to {bound:.1f} nats."
    )


def _has_checkpoint(registry: Registry) -> bool:
    run = registry.find(NAME)
    return run is not None and bool(run.checkpoints)


def _check_training(run: Run) -> float:
    """Returns the last validation bound, once the history has passed its checks."""
    history = run.history
    steps = [row["step"] for row in history]
    _require(steps == list(range(1, STEPS + 1)), "The history does not hold every step once.")
    soft_steps = [row["step"] for row in history if row["tau"]]
    _require(
        soft_steps == steps[:CURRICULUM_STEPS], f"The curriculum did not end at step {CURRICULUM_STEPS}."
    )
    bound = history[-1][VALIDATION_METRIC]
    # An untrained network guesses evenly, and its bound is an estimate of log K from a few rows.
    _require(
        bound < 0.95 * math.log(VOCABULARY), f"The network learnt nothing: its bound is {bound:.2f} nats."
    )
    return bound


def compare_ranks(data: str, job: Job) -> str:
    """Trains the same steps on one worker and on all, and compares what they logged."""
    spec = experiment.visible_workers()
    if spec.workers == 1:
        raise NotTriedError("There is one GPU, so several ranks were not compared with one.")
    recipe = experiment.write_recipe(job.folder, spec, data)
    # Dropout alone depends on the number of workers.
    changes = "--set", f"train.steps={_COMPARED_STEPS}", "--set", "model.dropout=0"
    histories = []
    for workers in (1, spec.workers):
        name = f"workers-{workers}"
        _run(job, "train", str(recipe), "--on", "local", "--name", name, "--workers", str(workers), *changes)
        histories.append(_registry(job).get(name).history)
    difference = require_agreement(*histories)
    return (
        f"1 rank and {spec.workers} agree within {difference:.1e} on {_COMPARED_STEPS} steps' losses and "
        "gradient norms, and on the bound."
    )


def require_agreement(alone: list[dict[str, float]], together: list[dict[str, float]]) -> float:
    """Returns the largest relative difference between two histories, unless it is too large."""
    largest = 0.0
    for one, several in zip(alone, together, strict=True):
        for name in _COMPARED_FIGURES:
            if name not in one:
                continue
            difference = abs(several[name] - one[name]) / abs(one[name])
            _require(
                difference <= _TOLERANCE,
                f"At step {one['step']:g}, {name} is {one[name]:.5g} on one rank and {several[name]:.5g} "
                "on several.",
            )
            largest = max(largest, difference)
    return largest


def _root(job: Job) -> Path:
    return job.folder / "root"


def _registry(job: Job) -> Registry:
    return Registry(open_store(str(_root(job))))


def _command(job: Job, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "duo_scale", *arguments, "--root", str(_root(job))]


def _run(job: Job, *arguments: str) -> None:
    if status := subprocess.run(_command(job, *arguments)).returncode:
        raise _failure(job, arguments[0], status)


def _failure(job: Job, command: str, status: int) -> CheckFailedError:
    last_line = job.log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    return CheckFailedError(f"`{command}` exited with status {status}: {last_line}")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise CheckFailedError(fault)
