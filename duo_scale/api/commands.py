"""The commands that a notebook needs, as functions. A keyword means what the command's option does."""

import contextlib
import gc
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from duo_scale.api.launching import GivenSource, LaunchOptions, run_distillation, run_training
from duo_scale.api.likelihood import run_evaluation
from duo_scale.config.recipe import MAX_TOO_LONG, Protocol, Scale
from duo_scale.errors import UserError
from duo_scale.evaluation.bound import Score
from duo_scale.pipeline.requests import trained_model
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.runtime.compiler import GRAPHS_PER_FUNCTION
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.storage.store import open_root

if TYPE_CHECKING:
    import pandas

    from duo_scale.api.compare_result import CompareResult

Location = str | os.PathLike[str]
# A source with its reading options is {"url": "a.csv", "column": "body"}, as in a recipe.
Data = Location | Mapping[str, Any]
On = Literal["local", "ray", "slurm", "ray,slurm"]
# What --set takes, as {"train.lr": 1e-3} or as ["train.lr=1e-3"].
Overrides = Mapping[str, Any] | Sequence[str]


def train(
    recipe: Location,
    *,
    data: Data | None = None,
    scale: Scale | None = None,
    name: str | None = None,
    until: int | None = None,
    overrides: Overrides = (),
    root: Location | None = None,
    workers: int | None = None,
    on: On | None = None,
    site: Location | None = None,
) -> str:
    """Trains a model, or goes on from its last checkpoint, and returns that checkpoint as RUN@STEP."""
    options = _launch_options(root, workers, on, site, overrides)
    with _leaving_the_process_unchanged():
        registry, outcome = run_training(
            options, os.fspath(recipe), data=_source(data), scale=scale, name=name, until=until
        )
    return trained_model(outcome.tasks, registry).ref


def distill(
    recipe: Location,
    teacher: str,
    *,
    data: Data | None = None,
    scale: Scale | None = None,
    name: str | None = None,
    until: int | None = None,
    overrides: Overrides = (),
    root: Location | None = None,
    workers: int | None = None,
    on: On | None = None,
    site: Location | None = None,
) -> str:
    """Distils `teacher` in the recipe's rounds, and returns the last student's checkpoint as RUN@STEP."""
    options = _launch_options(root, workers, on, site, overrides)
    with _leaving_the_process_unchanged():
        registry, outcome = run_distillation(
            options, os.fspath(recipe), teacher, data=_source(data), scale=scale, name=name, until=until
        )
    return trained_model(outcome.tasks, registry).ref


def evaluate(
    ref: str,
    *,
    data: Data | None = None,
    protocol: Protocol = "paper",
    draws: int = 1,
    rows: int | None = None,
    rows_of: str | None = None,
    eos: bool = True,
    max_too_long: float = MAX_TOO_LONG,
    seed: int = 0,
    plugins: Sequence[Location] = (),
    overrides: Overrides = (),
    root: Location | None = None,
    workers: int | None = None,
    on: On | None = None,
    site: Location | None = None,
) -> Score:
    """Returns a model's likelihood bound on its held-out rows or on `data`, and stores it for the report."""
    options = _launch_options(root, workers, on, site, overrides)
    with _leaving_the_process_unchanged():
        likelihood = run_evaluation(
            options,
            ref,
            data=_source(data),
            protocol=protocol,
            draws=draws,
            rows=rows,
            rows_of=rows_of,
            eos=eos,
            max_too_long=max_too_long,
            seed=seed,
            plugins=plugins,
        )
    return likelihood.score


def compare(
    *runs: str | Sequence[str],
    data: Data | None = None,
    protocol: Protocol = "paper",
    draws: int | None = None,
    rows: int | None = None,
    eos: bool = True,
    max_too_long: float = MAX_TOO_LONG,
    seed: int = 0,
    plugins: Sequence[Location] = (),
    overrides: Overrides = (),
    root: Location | None = None,
    workers: int | None = None,
    on: On | None = None,
    site: Location | None = None,
) -> "CompareResult":
    """Sets runs against the first, on the same rows and noise. Each argument is a ref or a list of refs.

    Runs that differ only in their seed count as one model, however they are listed.
    """
    # The other functions should not wait for pandas to load.
    from duo_scale.api.comparing import run_comparison

    refs: list[Any] = [
        ref for given in runs for ref in (given if isinstance(given, list | tuple) else [given])
    ]
    if wrong := [ref for ref in refs if not isinstance(ref, str)]:
        raise UserError(f"compare takes the names of runs, and got a {type(wrong[0]).__name__}")
    options = _launch_options(root, workers, on, site, overrides)
    with _leaving_the_process_unchanged():
        return run_comparison(
            options,
            refs,
            data=_source(data),
            protocol=protocol,
            draws=draws,
            rows=rows,
            eos=eos,
            max_too_long=max_too_long,
            seed=seed,
            plugins=plugins,
        )


def history(run: str, root: Location | None = None) -> "pandas.DataFrame":
    """Returns what a run has logged, a row for each logged step. RUN@STEP leaves out the later steps."""
    import pandas

    registry = Registry(open_root(root))
    rows = registry.get(run_of(run)).history
    last = registry.resolve(run).checkpoint.step if "@" in run else math.inf
    rows = [row for row in rows if row["step"] <= last]
    return pandas.DataFrame(rows or {"step": []}).astype({"step": int}).set_index("step")


@contextlib.contextmanager
def _leaving_the_process_unchanged() -> Iterator[None]:
    """Undoes the settings that a worker in the caller's process would leave behind."""
    if torchrun_rank() is not None:
        raise UserError("the Python API starts its workers itself; under torchrun, use the command line")
    was_frozen = gc.get_freeze_count() > 0
    graphs = max(torch._dynamo.config.recompile_limit, GRAPHS_PER_FUNCTION)
    try:
        with torch._dynamo.config.patch(recompile_limit=graphs):
            yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _launch_options(
    root: Location | None, workers: int | None, on: On | None, site: Location | None, overrides: Overrides
) -> LaunchOptions:
    return LaunchOptions(root, workers, on, _path(site), _as_text(overrides))


def _path(location: Location | None) -> str | None:
    return None if location is None else os.fspath(location)


def _source(data: Data | None) -> GivenSource | None:
    if not isinstance(data, Mapping):
        return _path(data)
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in data.items()}


def _as_text(overrides: Overrides) -> list[str]:
    """Returns the overrides as --set takes them."""
    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)
