"""The commands `reproduce`, `train` and `distill`."""

import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import Detach, DryRun, On, Site, finished_tasks
from duo_scale.cli.reading import Reading, source_of, with_reading_options
from duo_scale.errors import NoGpuError
from duo_scale.runtime.display import printable

if TYPE_CHECKING:
    from duo_scale.config.recipe import Recipe
    from duo_scale.registry.catalog import Registry
    from duo_scale.tasks.specs import Task


_MOST_MODELS_NAMED = 8
_SAMPLES_SHOWN = 3
_NO_GPU_ADVICE = """this machine has no GPU, so nothing was downloaded. To run the plan above:
  on Ray, from anywhere     RAY_ADDRESS=http://HEAD:8265, with --root s3://BUCKET/PREFIX (docs/clusters.md)
  on SLURM, at a login node --on slurm, and --site PROFILE.yaml for partition and account (docs/clusters.md)
  small, on this machine    --scale tiny
With make, write ROOT=, ON=, SITE= and SCALE=. `duo-scale doctor` checks a site first"""


@with_reading_options
def reproduce(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    scale: o.Scale = None,
    baselines: o.Baselines = None,
    model: Annotated[
        str | None, Option(metavar="REF", help="Distil and evaluate this model, in place of training one.")
    ] = None,
    name: o.Name = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Prepare, train, distil, evaluate and report. Run again, it does only what is left."""
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.pipeline.requests import ReproduceRequest

    options = LaunchOptions(root, workers, on, site, overrides, detach, dry_run)
    resolved = options.recipe(
        recipe, name, source_of(data, reading), scale, baselines=baselines, teacher=model
    )
    try:
        registry, outcome = options.run(lambda opened: ReproduceRequest.of(opened, resolved, model, name))
    except NoGpuError:
        _print_plan(resolved, root)
        raise NoGpuError(_NO_GPU_ADVICE) from None
    _print_reproduction(registry, finished_tasks(outcome, as_json), as_json)


def _print_reproduction(registry: "Registry", tasks: "Sequence[Task]", as_json: bool) -> None:
    from duo_scale.data.shards import Dataset
    from duo_scale.evaluation.bound import format_perplexity, perplexity
    from duo_scale.pipeline.requests import main_and_further
    from duo_scale.registry.catalog import TENSORBOARD
    from duo_scale.registry.records import format_left_out
    from duo_scale.report.page import PAGE
    from duo_scale.tasks.evaluation_specs import EvaluateTask

    scored = next(task for task in tasks if isinstance(task, EvaluateTask))
    bound = scored.result(registry)
    assert bound is not None
    left_out = Dataset.open(registry.root, scored.data).examples_left_out
    figures = bound.model_dump(include={"nll", "stderr", "unigram_nll"})
    figures["bits_per_character"] = bound.bits_per_character
    figures["examples_left_out"] = left_out

    is_exact = registry.resolve(scored.ref).run.record.method.is_causal
    heading = "Held-out perplexity" if is_exact else "Held-out perplexity bound"
    score = format_perplexity(perplexity(bound.nll))
    if bound.unigram_nll is not None:
        score += f" (a unigram model: {perplexity(bound.unigram_nll):.1f})"
    if bound.bits_per_character:
        score += f", {bound.bits_per_character:.3f} bits per character"
    if left_out:
        score += f", leaving out {format_left_out(left_out)}"

    # With the further distillers last, adding one to a recipe moves no other entry of the list.
    main, further = main_and_further(tasks)
    refs = [task.final_ref for task in (*main, *further)]
    models = ", ".join(refs[:_MOST_MODELS_NAMED]) or "none"
    if len(refs) > _MOST_MODELS_NAMED:
        models += f", and {len(refs) - _MOST_MODELS_NAMED} more"

    samples, shown = _some_samples(registry, tasks)
    page = registry.root.url_of(PAGE)
    board = registry.root.url_of(TENSORBOARD)
    places = {"report": page, "tensorboard": board}
    o.emit(
        as_json,
        {"refs": refs, **figures, "ppl": perplexity(bound.nll), **places, "samples": samples},
        f"{shown}{heading:27}{score}\n"
        f"Models trained             {models}\n"
        f"Report                     {page}\n"
        f"TensorBoard logs           {board}",
    )


def _some_samples(registry: "Registry", tasks: "Sequence[Task]") -> tuple[list[str], str]:
    """Returns the main model's first samples at its most steps: in full, and shortened for printing."""
    from duo_scale.tasks.evaluation_specs import SampleTask

    drawn = [task for task in tasks if isinstance(task, SampleTask) and not task.baseline]
    if not drawn:
        return [], ""
    of_main_model = [task for task in drawn if task.ref == drawn[0].ref]
    task = max(of_main_model, key=lambda task: task.settings.steps)
    result = task.result(registry)
    assert result is not None
    texts = result.texts[:_SAMPLES_SHOWN]
    lines = (
        textwrap.fill(text, 100, initial_indent="- ", subsequent_indent="  ", max_lines=4) for text in texts
    )
    return texts, "\n".join([f"Samples of {task.ref}", *lines, "", ""])


def _print_plan(recipe: "Recipe", root: str | None) -> None:
    from duo_scale.cli.plan_command import plan_text
    from duo_scale.tools.plan.plan import make_plan

    print(printable(plan_text(make_plan(recipe, o.open_registry(root)))), end="\n\n", file=sys.stderr)


@with_reading_options
def train(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    scale: o.Scale = None,
    name: o.Name = None,
    until: o.Until = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Train a model, or go on from its last checkpoint."""
    from duo_scale.api.launching import LaunchOptions, run_training

    options = LaunchOptions(root, workers, on, site, overrides, detach, dry_run)
    registry, outcome = run_training(
        options, recipe, data=source_of(data, reading), scale=scale, name=name, until=until
    )
    _print_model(registry, finished_tasks(outcome, as_json), as_json)


@with_reading_options
def distill(
    recipe: o.RecipeName,
    teacher: Annotated[str, Option(metavar="REF", help="The checkpoint to distil.")],
    data: Annotated[str | None, Option(metavar="URL", help="Distil on this text.")] = None,
    scale: o.Scale = None,
    name: Annotated[
        str | None,
        Option(
            metavar="RUN",
            help="Rounds are named RUN-dcd1, RUN-sdtt1 or RUN-mm1, and on.",
            show_default="the teacher's",
        ),
    ] = None,
    until: o.Until = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Distil a model to fewer sampling steps, one run for each round.

    By default it uses DCD for Duo and UDLM, and SDTT for MDLM. --set distill.kind=moment-matching suits all
    three.
    """
    from duo_scale.api.launching import LaunchOptions, run_distillation

    options = LaunchOptions(root, workers, on, site, overrides, detach, dry_run)
    registry, outcome = run_distillation(
        options, recipe, teacher, data=source_of(data, reading), scale=scale, name=name, until=until
    )
    _print_model(registry, finished_tasks(outcome, as_json), as_json)


def _print_model(registry: "Registry", tasks: "Sequence[Task]", as_json: bool) -> None:
    from duo_scale.pipeline.requests import trained_model
    from duo_scale.registry.links import entry_sha256

    entry = trained_model(tasks, registry)
    sha256 = entry_sha256(entry)
    finished = entry.finished is not None
    value = {"ref": entry.ref, "step": entry.checkpoint.step, "weights_sha256": sha256, "finished": finished}
    o.emit(as_json, value, f"{entry.ref}  {'finished' if finished else 'paused'}  weights {sha256[:12]}")
