"""reproduce, train and distill."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.display import display

if TYPE_CHECKING:
    from duo_scale.registry.catalog import Entry


def reproduce(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    name: o.Name = None,
    root: o.Root = None,
    on: o.On = None,
    workers: o.Workers = None,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
) -> None:
    """Prepare, train, distil, evaluate and report. Run again, it does only what is left."""
    resolved = o.resolve_recipe(recipe, overrides, workers, name, data)
    with display() as report:
        from duo_scale.evaluation.bound import perplexity
        from duo_scale.report.page import write_report
        from duo_scale.tasks.specs import EvaluateTask, TrainTask

        pipeline = o.open_pipeline(root, on, report)
        registry, tasks = pipeline.registry, pipeline.reproduce(resolved)
        page = write_report(registry)
    bound = next(task.result(registry) for task in tasks if isinstance(task, EvaluateTask))
    assert bound is not None
    refs = [task.final_ref for task in tasks if isinstance(task, TrainTask)]
    board = registry.root.url_of("tensorboard")
    unigram = "" if bound.unigram_nll is None else f" (a unigram model: {perplexity(bound.unigram_nll):.1f})"
    figures = bound.model_dump(include={"nll", "stderr", "unigram_nll"})
    o.emit(
        as_json,
        {"refs": refs, **figures, "ppl": perplexity(bound.nll), "report": page, "tensorboard": board},
        f"Held-out perplexity bound  {perplexity(bound.nll):.1f}{unigram}\n"
        f"Models                     {', '.join(refs)}\n"
        f"Report                     {page}\n"
        f"TensorBoard logs           {board}",
    )


def train(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    name: o.Name = None,
    until: o.Until = None,
    root: o.Root = None,
    on: o.On = None,
    workers: o.Workers = None,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
) -> None:
    """Train a model, or go on from its last checkpoint."""
    resolved = o.resolve_recipe(recipe, overrides, workers, name, data)
    with display() as report:
        outcome = _outcome(o.open_pipeline(root, on, report).train(resolved, until))
    o.emit(as_json, *outcome)


def distill(
    recipe: o.RecipeName,
    teacher: Annotated[str, Option(metavar="REF", help="The checkpoint to distil.")],
    data: Annotated[str | None, Option(metavar="URL", help="Distil on this text.")] = None,
    name: Annotated[
        str | None,
        Option(metavar="RUN", help="Rounds are named RUN-dcd1 and on.", show_default="the teacher's"),
    ] = None,
    until: o.Until = None,
    root: o.Root = None,
    on: o.On = None,
    workers: o.Workers = None,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
) -> None:
    """Distil a model to fewer sampling steps, one run for each round of DCD."""
    with display() as report:
        entry = o.open_registry(root).resolve(teacher)
        # Students of an earlier checkpoint must not take the names that `reproduce` will need.
        default_name = entry.run.name if entry.finished else entry.ref.replace("@", "-")
        resolved = o.resolve_recipe(recipe, overrides, workers, name or default_name, data)
        outcome = _outcome(o.open_pipeline(root, on, report).distill(resolved, entry, until))
    o.emit(as_json, *outcome)


def _outcome(entry: "Entry") -> tuple[dict[str, Any], str]:
    from duo_scale.tasks.networks import entry_sha256

    sha256, finished = entry_sha256(entry), entry.finished is not None
    value = {"ref": entry.ref, "step": entry.checkpoint.step, "weights_sha256": sha256, "finished": finished}
    return value, f"{entry.ref}  {'finished' if finished else 'paused'}  weights {sha256[:12]}"
