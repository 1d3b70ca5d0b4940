"""plan: what a recipe will do, need and cost."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import Site
from duo_scale.cli.reading import Reading, source_of, with_reading_options
from duo_scale.cli.score_commands import Draws, Limit, Shots, read_pairs
from duo_scale.runtime.gpus import GPUS
from duo_scale.tools.plan import cluster

if TYPE_CHECKING:
    from duo_scale.tools.plan.ledger import PlannedTask
    from duo_scale.tools.plan.plan import Plan

_WIDTH = 100


@with_reading_options
def plan(
    recipe: o.RecipeName,
    data: o.DataPath = None,
    name: o.Name = None,
    scale: o.Scale = None,
    baselines: o.Baselines = None,
    workers: Annotated[
        int | None,
        Option(
            min=1,
            help="How many GPUs; in a sweep, for each trial.",
            show_default=str(cluster.DEFAULT_WORKERS),
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(
            metavar="CARD",
            help=f"{', '.join(GPUS)}, or GIGABYTES:TFLOPS.",
            show_default=f"the site's, or {cluster.DEFAULT_GPU}",
        ),
    ] = None,
    gpus_per_node: Annotated[
        int | None,
        Option(min=1, help="GPUs in a node.", show_default=f"the site's, or {cluster.DEFAULT_GPUS_PER_NODE}"),
    ] = None,
    site: Site = None,
    utilisation: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The share of the GPU's peak rate to assume while it computes.",
            show_default=f"the run's logged speed, or {cluster.DEFAULT_UTILISATION}",
        ),
    ] = None,
    pace: Annotated[
        str | None,
        Option(metavar="FILE", help="Take the GPU and its speed from the file that `make gpu-check` left."),
    ] = None,
    price: Annotated[float | None, Option(help="What a GPU hour costs, in any currency.")] = None,
    score: Annotated[
        list[str] | None, Option(metavar="URL", help="Also price `score` on this file. Repeatable.")
    ] = None,
    lm_eval: Annotated[
        list[str] | None,
        Option(metavar="TASK", help="Also price this task, whose data is fetched. Repeatable."),
    ] = None,
    shots: Shots = None,
    limit: Limit = None,
    draws: Draws = 128,
    root: o.Root = None,
    overrides: o.Overrides = None,
    as_json: o.Json = False,
    *,
    reading: Reading,
) -> None:
    """Show a recipe's tasks, tokens, storage, GPU memory and GPU hours. Needs no GPU and no network."""
    from duo_scale.config.recipe import HarnessSettings, ItemScoring
    from duo_scale.config.site import load_site
    from duo_scale.config.validation import validate
    from duo_scale.recipes.options import resolve_recipe
    from duo_scale.tools.plan.pace import Pace
    from duo_scale.tools.plan.plan import make_plan
    from duo_scale.tools.plan.questions import Questions, of_harness

    # The reading options are for --data or, without it, for --score.
    of_items = reading if score and data is None else {}
    source = None if of_items else source_of(data, reading)
    resolved = resolve_recipe(recipe, overrides, workers, name, source, scale, baselines, root=root)
    slurm = load_site(site, overrides or []).slurm
    harness = validate(HarnessSettings, {"draws": draws, "shots": shots, "limit": limit}, "plan")
    asked = [Questions(url, read_pairs(url, **of_items), ItemScoring(draws=draws)) for url in score or ()]
    asked += [of_harness(task, harness) for task in lm_eval or ()]
    measured = None if pace is None else Pace.read(pace)
    registry = o.open_registry(root)
    made = make_plan(resolved, registry, gpu, gpus_per_node, utilisation, price, slurm, asked, measured)
    o.emit(as_json, dataclasses.asdict(made), plan_text(made))


def plan_text(plan: "Plan") -> str:
    hardware, assumed = plan.hardware, " (assumed)" if plan.vocabulary_assumed else ""
    nodes = f" on {hardware.nodes} nodes" if hardware.nodes > 1 else ""
    heading = (
        f"{plan.name}: {plan.parameters:,} parameters, vocabulary {plan.vocabulary:,}{assumed}, "
        f"rows of {plan.length} tokens\n"
        f"Planned for {hardware.workers} × {hardware.gpu.name} ({hardware.gpu.gigabytes:g} GB){nodes}, "
        f"in {hardware.precision}. Root: {plan.root}"
    )
    tasks = o.table(("Task", "", "State", "Tokens", "GPU hours left"), _task_rows(plan.tasks))
    stages = o.table(("Stage", "Micro-batch", "Memory a GPU", "Largest that fits"), _stage_rows(plan))
    counts = o.table(("GPUs", "Training takes", "GPU hours", "Efficiency", ""), _scaling_rows(plan))
    notes = [("Memory", _memory(plan)), ("Tokens", _tokens(plan)), ("Storage", _storage(plan))]
    if plan.saving.steps:
        saved = f"{plan.saving.steps:,} steps and {plan.saving.gpu_hours:,.3g} GPU hours"
        notes.append(("Saving", f"Trials that begin alike share those steps, which saves {saved}."))
    notes += [("Cost", _cost(plan)), ("Basis", _basis(plan)), *(("Warning", each) for each in plan.warnings)]
    return "\n\n".join([heading, tasks, stages, counts, "\n".join(itertools.starmap(_note, notes))])


def _note(label: str, text: str) -> str:
    # An option stays on one line with its value, so that it can be copied.
    lines = textwrap.wrap(
        text.replace("--set ", "--set\0"), _WIDTH - 9, break_long_words=False, break_on_hyphens=False
    )
    return f"{label:9}" + f"\n{'':9}".join(lines).replace("\0", " ")


def _task_rows(tasks: "list[PlannedTask]") -> Iterator[tuple[str, ...]]:
    for kind, grouped in itertools.groupby(tasks, lambda task: task.baseline or task.kind):
        group = list(grouped)
        done = sum(task.state == "done" for task in group)
        state = "done" if done == len(group) else f"{done} of {len(group)} done" if done else "to do"
        if state != "done" and (steps := sum(task.steps_done or 0 for task in group)):
            state = f"step {steps:,} of {sum(task.steps or 0 for task in group):,}"
        plural = {"prepare": "data sets", "train": "runs", "distill": "rounds", "evaluate": "bounds"}.get(
            kind, "sets"
        )
        tokens = "~" * any(task.tokens_estimated for task in group)
        tokens += _count(sum(task.tokens or 0 for task in group))
        tokens = "unknown" if any(task.tokens is None for task in group) else tokens
        left = sum(task.gpu_hours_left for task in group)
        what = group[0].name if len(group) == 1 else f"{len(group)} {plural}"
        kind, what = ("baseline", kind) if group[0].baseline else (kind, what)
        yield kind, what, state, "-" if kind == "report" else tokens, _rounded(left) if left else "-"


def _stage_rows(plan: "Plan") -> Iterator[tuple[str, ...]]:
    for stage in plan.memory.stages:
        passes = f", {stage.micro_batches} a step" if stage.micro_batches else ""
        size = _bytes(stage.bytes) + ("" if stage.fits else ", TOO MUCH")
        largest = _rows(stage.largest_micro_batch)
        largest += (
            " (a worker's whole share)" if passes and stage.largest_micro_batch == stage.most_rows else ""
        )
        yield stage.stage, _rows(stage.micro_batch) + passes, size, largest


def _scaling_rows(plan: "Plan") -> Iterator[tuple[object, ...]]:
    for each in plan.scaling:
        if not each.fits:
            yield each.workers, "-", "-", "-", "does not fit"
            continue
        advice = "recommended" if each.workers == plan.recommended_workers else ""
        yield each.workers, _duration(each.hours), _rounded(each.gpu_hours), f"{each.efficiency:.0%}", advice


def _duration(hours: float) -> str:
    return f"{_rounded(hours / 24)} days" if hours > 48 else f"{_rounded(hours)} hours"


def _memory(plan: "Plan") -> str:
    memory = plan.memory
    verdict = "fits in" if memory.fits else "DOES NOT FIT in"
    text = (
        f"An estimated {_bytes(memory.peak_bytes)} {verdict} the {_bytes(memory.usable_bytes)} for tensors."
    )
    flags = " ".join(f"--set {override}" for override in memory.overrides)
    if not memory.fits:
        if flags:
            return f"{text} Add {flags}"
        if fitting := [each.workers for each in plan.scaling if each.fits]:
            return f"{text} Not even one row does: use {min(fitting)} GPUs, or choose a larger GPU."
        return f"{text} Not even one row does: choose a larger GPU."
    return f"{text} For the largest, add {flags}" if memory.largest_micro_batch > memory.micro_batch else text


def _tokens(plan: "Plan") -> str:
    tokens = plan.tokens
    text = f"{_count(tokens.train)} in training"
    if tokens.corpus and tokens.epochs:
        about = "an estimated " if tokens.corpus_estimated else ""
        text += f", or {_rounded(tokens.epochs)} epochs of {about}{_count(tokens.corpus)}"
    return text + (f", and {_count(tokens.distill)} in distillation." if tokens.distill else ".")


def _storage(plan: "Plan") -> str:
    space = plan.storage
    text = (
        f"About {_bytes(space.total_bytes)} in the root: shards {_bytes(space.shard_bytes)}, up to "
        f"{space.checkpoints} checkpoints of {_bytes(space.checkpoint_bytes)}, final weights "
        f"{_bytes(space.final_weight_bytes)}, samples {_bytes(space.sample_bytes)}"
    )
    text += f", the judge {_bytes(space.judge_bytes)}." if space.judge_bytes else "."
    if space.download_bytes:
        text += f" Downloads take about {_bytes(space.download_bytes)} in the Hugging Face cache."
    if space.row_cache_bytes:
        text += f" Each node caches up to {_bytes(space.row_cache_bytes)} of rows."
    return text


def _cost(plan: "Plan") -> str:
    cost = plan.cost
    if not cost.gpu_hours_left:
        return "No GPU work is left."
    whole = f" left of {_rounded(cost.gpu_hours)}" if cost.gpu_hours_left < cost.gpu_hours else ""
    text = (
        f"{_rounded(cost.gpu_hours_left)} GPU hours{whole}, or {_duration(cost.hours_left)} on this hardware"
    )
    text += "." if cost.price_left is None else f"; {_rounded(cost.price_left)} at the price given."
    if cost.prepare_core_hours_left >= 0.1:
        text += f" Preparing takes about {_rounded(cost.prepare_core_hours_left)} CPU core hours."
    return text


def _basis(plan: "Plan") -> str:
    cost = plan.cost
    if cost.assumed_utilisation is not None:
        return (
            f"{cost.flops:.1e} FLOPs at {100 * cost.assumed_utilisation:g}% of {cost.peak_tflops:g} TFLOP/s, "
            "and time for communication and the host. Each is an assumption, never measured on a GPU; "
            "--pace takes a measured one from `make gpu-check`."
        )
    logged = "; ".join(
        f"{pace.run} logged {pace.tokens_per_second:,.0f} tokens/s on {pace.workers} × {pace.device}"
        for pace in cost.measured
    )
    return f"Measured: {logged}. The hours are scaled to that pace, whatever --gpu says."


def _rows(count: int) -> str:
    return "none" if not count else "1 row" if count == 1 else f"{count} rows"


def _rounded(value: float) -> str:
    """Three digits at most: these are estimates."""
    if 0 < value < 0.01:
        return "<0.01"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.{3 if value >= 1 else 2}g}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    power = min(len(units) - 1, (len(str(int(value))) - 1) // 3)
    return _rounded(value / 1000**power) + units[power]


def _count(tokens: int) -> str:
    return _scaled(tokens, ("", "K", "M", "B", "T"))


def _bytes(size: int) -> str:
    return _scaled(size, (" bytes", " kB", " MB", " GB", " TB"))
