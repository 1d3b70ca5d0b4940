"""The command `plan`, which shows what a recipe will do, need and cost."""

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
    from duo_scale.tools.plan.cap import PlannedCap
    from duo_scale.tools.plan.costs import PlannedTask
    from duo_scale.tools.plan.plan import Plan

_WIDTH = 100
_LABEL_WIDTH = 9
# What several tasks of one kind are called. Those of any other kind are "sets".
_PLURALS = {"prepare": "data sets", "train": "runs", "distill": "rounds", "evaluate": "bounds"}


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
    """Show a recipe's tasks, tokens, storage, GPU memory and GPU hours. Needs no GPU, and fetches no data."""
    from duo_scale.config.recipe import HarnessSettings, ItemScoring
    from duo_scale.config.site import load_site
    from duo_scale.config.validation import validate
    from duo_scale.recipes.options import resolve_recipe
    from duo_scale.tools.plan.pace import Pace
    from duo_scale.tools.plan.plan import make_plan
    from duo_scale.tools.plan.questions import Questions, of_harness

    # The reading options are for --data or, without it, for --score.
    item_reading = reading if score and data is None else {}
    source = None if item_reading else source_of(data, reading)
    resolved = resolve_recipe(recipe, overrides, workers, name, source, scale, baselines, root=root)
    slurm = load_site(site, overrides or []).slurm
    harness = validate(HarnessSettings, {"draws": draws, "shots": shots, "limit": limit}, "plan")
    asked = [Questions(url, read_pairs(url, **item_reading), ItemScoring(draws=draws)) for url in score or ()]
    asked += [of_harness(task, harness) for task in lm_eval or ()]
    measured = None if pace is None else Pace.read(pace)
    registry = o.open_registry(root)
    made = make_plan(resolved, registry, gpu, gpus_per_node, utilisation, price, slurm, asked, measured)
    o.emit(as_json, dataclasses.asdict(made), plan_text(made))


def plan_text(plan: "Plan") -> str:
    hardware = plan.hardware
    assumed = " (assumed)" if plan.vocabulary_assumed else ""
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
    notes = [("Memory", _memory_note(plan)), ("Tokens", _tokens_note(plan)), ("Storage", _storage_note(plan))]
    if plan.saving.steps:
        saved = f"{plan.saving.steps:,} steps and {plan.saving.gpu_hours:,.3g} GPU hours"
        notes.append(("Saving", f"Trials that begin alike share those steps, which saves {saved}."))
    notes.append(("Cost", _cost_note(plan)))
    if plan.cap:
        notes.append(("Cap", _cap_note(plan.cap)))
    notes.append(("Basis", _basis_note(plan)))
    notes += [("Warning", warning) for warning in plan.warnings]
    return "\n\n".join([heading, tasks, stages, counts, "\n".join(itertools.starmap(_note, notes))])


def _note(label: str, text: str) -> str:
    """Returns a wrapped paragraph with its label in the margin."""
    # An option stays on one line with its value, so that it can be copied.
    lines = textwrap.wrap(
        text.replace("--set ", "--set\0"),
        _WIDTH - _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    margin = "\n" + " " * _LABEL_WIDTH
    return label.ljust(_LABEL_WIDTH) + margin.join(lines).replace("\0", " ")


def _task_rows(tasks: "list[PlannedTask]") -> Iterator[tuple[str, ...]]:
    """Yields one row for each baseline, and one for each stretch of other tasks of one kind."""
    for key, grouped in itertools.groupby(tasks, lambda task: task.baseline or task.kind):
        group = list(grouped)
        kind = "baseline" if group[0].baseline else key
        if group[0].baseline:
            subject = key
        elif len(group) == 1:
            subject = group[0].name
        else:
            subject = f"{len(group)} {_PLURALS.get(key, 'sets')}"
        tokens = "-" if kind == "report" else _group_tokens(group)
        hours_left = sum(task.gpu_hours_left for task in group)
        yield kind, subject, _group_state(group), tokens, _rounded(hours_left) if hours_left else "-"


def _group_state(group: "list[PlannedTask]") -> str:
    done = sum(task.state == "done" for task in group)
    if done == len(group):
        return "done"
    if steps_done := sum(task.steps_done or 0 for task in group):
        return f"step {steps_done:,} of {sum(task.steps or 0 for task in group):,}"
    return f"{done} of {len(group)} done" if done else "to do"


def _group_tokens(group: "list[PlannedTask]") -> str:
    if any(task.tokens is None for task in group):
        return "unknown"
    count = _count(sum(task.tokens or 0 for task in group))
    return f"~{count}" if any(task.tokens_estimated for task in group) else count


def _stage_rows(plan: "Plan") -> Iterator[tuple[str, ...]]:
    for stage in plan.memory.stages:
        micro_batch = _rows(stage.micro_batch)
        largest = _rows(stage.largest_micro_batch)
        if stage.micro_batches:
            micro_batch += f", {stage.micro_batches} a step"
            if stage.largest_micro_batch == stage.most_rows:
                largest += " (a worker's whole share)"
        size = _bytes(stage.bytes)
        if not stage.fits:
            size += ", TOO MUCH"
        yield stage.stage, micro_batch, size, largest


def _scaling_rows(plan: "Plan") -> Iterator[tuple[object, ...]]:
    for option in plan.scaling:
        if not option.fits:
            yield option.workers, "-", "-", "-", "does not fit"
            continue
        advice = "recommended" if option.workers == plan.recommended_workers else ""
        yield (
            option.workers,
            _duration(option.hours),
            _rounded(option.gpu_hours),
            f"{option.efficiency:.0%}",
            advice,
        )


def _duration(hours: float) -> str:
    return f"{_rounded(hours / 24)} days" if hours > 48 else f"{_rounded(hours)} hours"


def _memory_note(plan: "Plan") -> str:
    memory = plan.memory
    verdict = "fits in" if memory.fits else "DOES NOT FIT in"
    text = (
        f"An estimated {_bytes(memory.peak_bytes)} {verdict} the {_bytes(memory.usable_bytes)} for tensors."
    )
    flags = " ".join(f"--set {override}" for override in memory.overrides)
    if not memory.fits:
        if flags:
            return f"{text} Add {flags}"
        if fitting := [option.workers for option in plan.scaling if option.fits]:
            return f"{text} Not even one row does: use {min(fitting)} GPUs, or choose a larger GPU."
        return f"{text} Not even one row does: choose a larger GPU."
    return f"{text} For the largest, add {flags}" if memory.largest_micro_batch > memory.micro_batch else text


def _tokens_note(plan: "Plan") -> str:
    tokens = plan.tokens
    text = f"{_count(tokens.train)} in training"
    if tokens.corpus and tokens.epochs:
        about = "an estimated " if tokens.corpus_estimated else ""
        text += f", or {_rounded(tokens.epochs)} epochs of {about}{_count(tokens.corpus)}"
    return text + (f", and {_count(tokens.distill)} in distillation." if tokens.distill else ".")


def _storage_note(plan: "Plan") -> str:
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


def _cost_note(plan: "Plan") -> str:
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


def _cap_note(cap: "PlannedCap") -> str:
    subject = f"The cap of {cap.gpu_hours:,.10g} GPU hours"
    need = f"All of the work needs about {_rounded(cap.needed)}"
    need += f", with the {_rounded(cap.spent)} that are spent." if cap.spent else "."
    if not cap.will_be_reached:
        return f"{subject} should not stop the work. {need}"
    if cap.spent >= cap.gpu_hours:
        return f"{subject} HAS BEEN REACHED, so nothing will start. {need}"
    where = f" during {cap.stops_in}" if cap.stops_in else ""
    if cap.steps_done is not None:
        where += f", after about {_rounded(cap.steps_done)} of its steps"
    return f"{subject} WILL BE REACHED{where}. {need}"


def _basis_note(plan: "Plan") -> str:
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
    if count == 0:
        return "none"
    return "1 row" if count == 1 else f"{count} rows"


def _rounded(value: float) -> str:
    """Formats an estimate with at most three significant digits."""
    if 0 < value < 0.01:
        return "<0.01"
    if value < 1:
        return f"{value:.2g}"
    rounded = f"{value:.3g}"
    return rounded if value < 100 else f"{float(rounded):,.0f}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    """Formats a number in the largest unit that it reaches. Each unit is 1,000 of the one before."""
    power = min(len(units) - 1, (len(str(int(value))) - 1) // 3)
    return _rounded(value / 1000**power) + units[power]


def _count(tokens: int) -> str:
    return _scaled(tokens, ("", "K", "M", "B", "T"))


def _bytes(size: int) -> str:
    return _scaled(size, (" bytes", " kB", " MB", " GB", " TB"))
