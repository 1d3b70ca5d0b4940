"""The commands that a notebook needs, as functions. A keyword means what the command's option does."""

import contextlib
import gc
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from duo_scale.config.recipe import MAX_TOO_LONG, Protocol, Scale, Scoring
from duo_scale.config.site import load_site
from duo_scale.config.validation import validate
from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.evaluation.bound import Score
from duo_scale.pipeline.evaluation import scoring_request
from duo_scale.pipeline.requests import DistillRequest, TrainRequest, trained_model
from duo_scale.pipeline.run import Pipeline
from duo_scale.recipes.options import resolve_recipe, resolve_resources
from duo_scale.recipes.plugins import load_plugin
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.runtime.compiler import GRAPHS_PER_FUNCTION
from duo_scale.runtime.display import display
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.storage.store import open_root
from duo_scale.tasks.evaluation_specs import EvaluateTask, HfScoreTask

if TYPE_CHECKING:
    import pandas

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
    changes = _as_text(overrides)
    resolved = resolve_recipe(os.fspath(recipe), changes, workers, name, _source(data), scale, root=root)
    with _pipeline(root, on, site, changes) as pipeline:
        tasks = pipeline.run(validate(TrainRequest, {"recipe": resolved, "until": until}, "train")).tasks
    return trained_model(tasks, pipeline.registry).ref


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
    changes = _as_text(overrides)
    resolved = resolve_recipe(
        os.fspath(recipe), changes, workers, name, _source(data), scale, root=root, teacher=teacher
    )
    with _pipeline(root, on, site, changes) as pipeline:
        tasks = pipeline.run(DistillRequest.of(pipeline.registry, resolved, teacher, name, until)).tasks
    return trained_model(tasks, pipeline.registry).ref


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
    changes = _as_text(overrides)
    resources = resolve_resources(changes, workers)
    settings = validate(
        Scoring, {"protocol": protocol, "draws": draws, "rows": rows, "seed": seed}, "evaluate"
    )
    with _pipeline(root, on, site, changes) as pipeline:
        for plugin in plugins:
            load_plugin(plugin)
        request = scoring_request(
            pipeline.registry, ref, _source(data), eos, rows_of, settings, resources, max_too_long
        )
        task, *_ = pipeline.run(request).tasks
    assert isinstance(task, EvaluateTask | HfScoreTask)
    result = task.result(pipeline.registry)
    assert result is not None
    masks = getattr(result, "tokens_left_out", 0) or 0
    examples = Dataset.open(pipeline.registry.root, task.data).examples_left_out
    return Score(result.nll, result.stderr, result.tokens, masks, examples)


def history(run: str, root: Location | None = None) -> "pandas.DataFrame":
    """Returns what a run has logged, a row for each logged step. RUN@STEP leaves out the later steps."""
    import pandas

    registry = Registry(open_root(root))
    rows = registry.get(run_of(run)).history
    last = registry.resolve(run).checkpoint.step if "@" in run else math.inf
    rows = [row for row in rows if row["step"] <= last]
    return pandas.DataFrame(rows or {"step": []}).astype({"step": int}).set_index("step")


@contextlib.contextmanager
def _pipeline(
    root: Location | None, on: On | None, site: Location | None, changes: list[str]
) -> Iterator[Pipeline]:
    """Shows progress on standard error, and undoes what a worker in this process would leave behind."""
    if torchrun_rank() is not None:
        raise UserError("the Python API starts its workers itself; under torchrun, use the command line")
    profile, was_frozen = load_site(_path(site), changes), gc.get_freeze_count()
    graphs = max(torch._dynamo.config.recompile_limit, GRAPHS_PER_FUNCTION)
    try:
        with display() as report, torch._dynamo.config.patch(recompile_limit=graphs):
            yield Pipeline(Registry(open_root(root)), report, profile, on)
    finally:
        if not was_frozen:
            gc.unfreeze()


def _path(location: Location | None) -> str | None:
    return None if location is None else os.fspath(location)


def _source(data: Data | None) -> str | dict[str, Any] | None:
    if not isinstance(data, Mapping):
        return _path(data)
    return {key: os.fspath(each) if isinstance(each, os.PathLike) else each for key, each in data.items()}


def _as_text(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [
            f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()
        ]
    return [overrides] if isinstance(overrides, str) else list(overrides)
