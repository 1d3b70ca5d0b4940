"""The commands that a notebook needs, as functions. A keyword means what the command's option does."""

import contextlib
import gc
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from duo_scale.api.launching import GivenData, GivenRecipe, LaunchOptions, run_distillation, run_training
from duo_scale.api.likelihood import run_evaluation
from duo_scale.api.texts import Sources
from duo_scale.config.recipe import MAX_TOO_LONG, Protocol, Scale
from duo_scale.errors import UserError
from duo_scale.evaluation.bound import Score
from duo_scale.pipeline.requests import trained_model
from duo_scale.recipes.notebook import running_definitions
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.runtime.compiler import GRAPHS_PER_FUNCTION
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.storage.store import open_root

if TYPE_CHECKING:
    import pandas

    from duo_scale.api.compare_result import CompareResult

Location = str | os.PathLike[str]
# A path, a list of texts, a datasets.Dataset, or a list of sources. A source with its reading options is
# {"url": "a.csv", "column": "body"}, as in a recipe, or {"texts": dataset, "column": "body"}.
Data = Location | Mapping[str, Any] | Iterable[Any]
On = Literal["local", "ray", "slurm", "ray,slurm"]
# What --set takes, as {"train.lr": 1e-3} or as ["train.lr=1e-3"].
Overrides = Mapping[str, Any] | Sequence[str]


def train(
    recipe: Location | Mapping[str, Any],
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
    with leaving_the_process_unchanged():
        registry, outcome = run_training(
            options, _recipe(recipe, root), data=_sources(data, root), scale=scale, name=name, until=until
        )
    return trained_model(outcome.tasks, registry).ref


def distill(
    recipe: Location | Mapping[str, Any],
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
    with leaving_the_process_unchanged():
        registry, outcome = run_distillation(
            options,
            _recipe(recipe, root),
            teacher,
            data=_sources(data, root),
            scale=scale,
            name=name,
            until=until,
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
    with leaving_the_process_unchanged():
        likelihood = run_evaluation(
            options,
            ref,
            data=_sources(data, root),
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
    with leaving_the_process_unchanged():
        return run_comparison(
            options,
            refs,
            data=_sources(data, root),
            protocol=protocol,
            draws=draws,
            rows=rows,
            eos=eos,
            max_too_long=max_too_long,
            seed=seed,
            plugins=plugins,
        )


def history(run: str | Iterable[str], root: Location | None = None) -> "pandas.DataFrame":
    """Returns what a run has logged, a row for each logged step. RUN@STEP leaves out the later steps.

    For a list of runs, the columns are (figure, run), so that `["loss"]` has a column for each run.
    """
    import pandas

    registry = Registry(open_root(root))
    if isinstance(run, str):
        if isinstance(root, str) and not registry.names():
            raise UserError(
                f"there is no run {run} in the root {registry.root.url}, which is empty. "
                "For several runs, write history([A, B])"
            )
        return _history_of(run, registry)
    tables = {ref: _history_of(ref, registry) for ref in run}
    if not tables:
        raise UserError("history needs at least one run")
    joined = pandas.concat(tables, axis="columns", names=["run", "figure"], sort=True)
    figures = dict.fromkeys(figure for _, figure in joined.columns)
    # Each figure has every run, in the order given, so that a run keeps its colour from plot to plot.
    columns = pandas.MultiIndex.from_product([figures, tables], names=["figure", "run"])
    return joined.swaplevel(axis="columns").reindex(columns=columns)


def _history_of(ref: str, registry: Registry) -> "pandas.DataFrame":
    import pandas

    rows = registry.get(run_of(ref)).history
    last = registry.resolve(ref).checkpoint.step if "@" in ref else math.inf
    rows = [row for row in rows if row["step"] <= last]
    return pandas.DataFrame(rows or {"step": []}).astype({"step": int}).set_index("step")


@contextlib.contextmanager
def leaving_the_process_unchanged() -> Iterator[None]:
    """Undoes the settings that a worker in the caller's process would leave behind."""
    if torchrun_rank() is not None:
        raise UserError("the Python API starts its workers itself; under torchrun, use the command line")
    was_frozen = gc.get_freeze_count() > 0
    graphs = max(torch._dynamo.config.recompile_limit, GRAPHS_PER_FUNCTION)
    try:
        with torch._dynamo.config.patch(recompile_limit=graphs), running_definitions():
            yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _launch_options(
    root: Location | None, workers: int | None, on: On | None, site: Location | None, overrides: Overrides
) -> LaunchOptions:
    profile = None if site is None else os.fspath(site)
    return LaunchOptions(root, workers, on, profile, overrides_as_text(overrides, Sources(root)))


def _recipe(recipe: Location | Mapping[str, Any], root: Location | None) -> GivenRecipe:
    return Sources(root).in_settings(recipe) if isinstance(recipe, Mapping) else os.fspath(recipe)


def _sources(data: Data | None, root: Location | None) -> GivenData | None:
    return None if data is None else Sources(root).of(data)


def overrides_as_text(overrides: Overrides, sources: Sources) -> list[str]:
    """Returns the overrides as --set takes them. As there, a list of strings that is data names files."""
    if isinstance(overrides, Mapping):
        changes = sources.in_settings(overrides, lists_are_paths=True)
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in changes.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)
