"""What `reproduce` would do, need and cost. It reads the root, and neither writes nor downloads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from duo_scale.config.recipe import Recipe
from duo_scale.config.site import SlurmSite
from duo_scale.errors import UserError
from duo_scale.pipeline.artifacts import Artifacts, Placeholders
from duo_scale.pipeline.requests import ReproduceRequest, SweepRequest, runs_in
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.identity import require_same_settings
from duo_scale.registry.run import Run
from duo_scale.report.page import PAGE
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.sweeps.shared_steps import Follower
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    JudgeRealTask,
    JudgeTask,
    MetricTask,
    RealText,
    SampleTask,
)
from duo_scale.tasks.specs import Task, TrainTask, TrialTask
from duo_scale.tasks.trial_scores import scoring_tasks
from duo_scale.tools.plan import cluster
from duo_scale.tools.plan.fit import MemoryPlan, fit, fits_on
from duo_scale.tools.plan.inventory import Inventory
from duo_scale.tools.plan.judges import PlannedJudge, planned_judge
from duo_scale.tools.plan.ledger import Ledger, PlannedTask
from duo_scale.tools.plan.pace import Pace
from duo_scale.tools.plan.questions import Questions
from duo_scale.tools.plan.space import Storage, storage
from duo_scale.tools.plan.throughput import Measured, measured_throughput, rehearsed_throughput
from duo_scale.tools.plan.timing import Scaling, recommended, scaling
from duo_scale.tools.plan.warnings import frequent_checkpoints, plan_warnings

# With GPT-2's tokenizer: see docs/performance.md.
_PREPARED_TOKENS_A_CORE_SECOND = 260_000


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu
    workers: int
    nodes: int
    mesh: tuple[int, ...]
    precision: str


@dataclass(frozen=True)
class Tokens:
    train: int
    distill: int
    left: int  # of both, with those of the baselines
    corpus: int | None
    corpus_estimated: bool
    epochs: float | None


@dataclass(frozen=True)
class Expense:
    flops: float
    gpu_hours: float
    gpu_hours_left: float
    hours_left: float  # on all the workers
    prepare_core_hours_left: float
    price_left: float | None
    peak_tflops: float
    # One of these two lies behind the hours.
    assumed_utilisation: float | None
    measured: list[Measured]


@dataclass(frozen=True)
class Saving:
    """What a sweep does not train, because its trials share their first steps."""

    steps: int
    gpu_hours: float


@dataclass(frozen=True)
class Plan:
    name: str
    root: str
    parameters: int
    vocabulary: int
    vocabulary_assumed: bool
    length: int
    hardware: Hardware
    tasks: list[PlannedTask]
    tokens: Tokens
    storage: Storage
    memory: MemoryPlan
    cost: Expense
    scaling: list[Scaling]
    recommended_workers: int | None
    saving: Saving
    warnings: list[str]


def make_plan(
    recipe: Recipe,
    registry: Registry,
    gpu: str | None = None,
    gpus_per_node: int | None = None,
    utilisation: float | None = None,
    price: float | None = None,
    site: SlurmSite | None = None,
    questions: Sequence[Questions] = (),
    pace: Pace | None = None,
) -> Plan:
    """The speed is `utilisation` or `pace`, or else one that the run has logged on GPUs, or else assumed."""
    if pace and (utilisation is not None or gpu):
        raise UserError("--pace gives the GPU and its speed; leave out --gpu and --utilisation")
    if utilisation is not None and not 0.001 <= utilisation <= 1:
        raise UserError("--utilisation is a share of the GPU's peak rate: give 0.001 to 1, such as 0.3")
    if price is not None and not 0 <= price < math.inf:
        raise UserError("--price is what a GPU hour costs: give a number of 0 or more")
    site, root = site or SlurmSite(), registry.root
    named = gpu or cluster.card_named(site.gpu_type or site.constraint)
    card = pace.gpu if pace else cluster.find_gpu(named or cluster.DEFAULT_GPU)
    is_unknown = site.gpu_type and not (named or pace)
    unknown = [f"The site's {site.gpu_type} is no known card; give --gpu."] if is_unknown else []
    request = SweepRequest.of(registry, recipe) if recipe.sweep else ReproduceRequest(recipe=recipe)
    chosen = Artifacts(registry).chosen(recipe.name) if recipe.sweep else {}
    if isinstance(request, SweepRequest):
        # It does only what its trials and their ranking need.
        needs: dict[str, object] = {
            "judge": recipe.evaluate.judge if request.needs_judge else None,
            "sample_steps": (1,),
            "zero_shot": {},
        }
        changes = {"evaluate": recipe.evaluate.model_copy(update=needs), "resources": request.resources}
        recipe = request.recipe.model_copy(
            update=changes | ({} if request.sweep.distils else {"distill": None})
        )
    layout = Layout(
        recipe.resources.workers or site.gpus_per_node or cluster.DEFAULT_WORKERS,
        gpus_per_node or site.workers_per_node or site.gpus_per_node or cluster.DEFAULT_GPUS_PER_NODE,
    )
    runs, clashes = _runs(runs_in(request.tasks(Placeholders(chosen=chosen))), registry)
    inventory = Inventory(recipe, registry, runs.get(recipe.name), list(runs))
    work = Workload(recipe, inventory.vocabulary, layout, usable_bytes=card.usable_bytes)
    throughputs = {
        "distill" if run.record.round else "train": throughput
        for name, task in request.runs.items()
        if utilisation is None
        and (recipe.sweep or task.recipe == recipe)
        and (run := runs.get(name))
        and (throughput := measured_throughput(run, replace(work, recipe=task.recipe), card))
    }
    if not throughputs and utilisation is None and (rehearsed := rehearsed_throughput(work, registry, card)):
        throughputs["train"] = rehearsed
    if pace:
        throughputs = {"train": pace.nearest(work.for_stage(False), False, card)}
    ledger = Ledger(work, card, utilisation or cluster.DEFAULT_UTILISATION, registry, runs, throughputs, pace)
    judge = planned_judge(work, registry)
    specs = request.tasks(Placeholders(judge.key, chosen))
    trials = [spec for spec in specs if isinstance(spec, TrialTask) and not spec.followers]
    followers = [each for spec in specs if isinstance(spec, TrialTask) for each in spec.followers]
    if trials:
        specs = [*runs_in(specs).values(), *(part for trial in trials for part in scoring_tasks(trial))]
    ended = {trial.trial.run for trial in trials if not clashes and trial.is_done(registry)}
    shared = {each.trial.run: each.step for each in followers if not each.trial.teacher}
    tasks = [*map(ledger.prepare, inventory.items), *_planned(specs, ledger, inventory, judge, shared)]
    tasks = [
        replace(task, state="done", tokens_left=0, gpu_hours_left=0) if task.name in ended else task
        for task in tasks
    ]
    tasks += [ledger.questions(each, inventory.train) for each in questions]
    workloads = _distinct(work, [trial.trial.recipe for trial in trials])
    caches = [fit(each, card) for each in workloads]
    reported = all(task.state == "done" for task in tasks) and root.exists(PAGE)
    tasks.append(PlannedTask("report", PAGE, "done" if reported else "to do"))
    counts = _scaling(ledger, workloads)
    return Plan(
        name=recipe.name,
        root=root.url,
        parameters=work.parameters,
        vocabulary=work.vocabulary,
        vocabulary_assumed=inventory.vocabulary_is_assumed,
        length=work.length,
        hardware=Hardware(card, layout.workers, layout.nodes, layout.mesh, work.precision),
        tasks=tasks,
        tokens=_tokens(tasks, bool(recipe.sweep)),
        storage=storage(work, specs, inventory, root, judge),
        memory=max(caches, key=lambda memory: memory.peak_bytes),
        cost=_cost(tasks, ledger, price),
        scaling=counts,
        recommended_workers=recommended(counts),
        saving=_saving(followers, ledger),
        warnings=[
            *clashes,
            *unknown,
            *(pace.warnings(work) if pace else []),
            *inventory.warnings,
            *judge.warnings,
            *plan_warnings(work, inventory),
            *frequent_checkpoints(
                work, next(task.gpu_hours for task in tasks if task.kind in ("train", "distill"))
            ),
            *_sweep_warnings(recipe),
        ],
    )


def _saving(followers: list[Follower], ledger: Ledger) -> Saving:
    hours = (
        ledger.step_hours(
            ledger.of(each.trial.recipe).work, range(each.step), "distill" if each.trial.teacher else "train"
        )
        for each in followers
    )
    return Saving(sum(each.step for each in followers), sum(hours))


def _runs(wanted: dict[str, TrainTask], registry: Registry) -> tuple[dict[str, Run], list[str]]:
    """The recipe's runs, up to the first whose name another experiment has taken."""
    runs: dict[str, Run] = {}
    for name, planned in wanted.items():
        if run := registry.find(name):
            try:
                require_same_settings(run.record, planned.recipe, planned.round)
            except UserError as error:
                return runs, [f"This is the plan of a new run, because {error}."]
            runs[name] = run
    return runs, []


def _planned(
    specs: Sequence[Task],
    ledger: Ledger,
    inventory: Inventory,
    judge: PlannedJudge,
    shared: dict[str, int],
) -> Iterator[PlannedTask]:
    ledgers = {spec.run: ledger.of(spec.recipe) for spec in specs if isinstance(spec, TrainTask)}
    for spec in specs:
        match spec:
            case TrainTask():
                task = ledgers[spec.run].train(spec, inventory.validation, shared.get(spec.run, 0))
            case EvaluateTask():
                task = ledgers[run_of(spec.ref)].evaluate(spec, inventory.scored_at(spec.data))
            case SampleTask():
                task = ledgers[run_of(spec.ref)].sample(spec)
            case JudgeTask() | MetricTask(real=RealText()) | JudgeRealTask():
                task = ledger.judge(spec, judge.parameters)
            case _:
                # A metric that needs no judge uses no GPU.
                continue
        yield replace(task, baseline=getattr(spec, "baseline", None))


def _distinct(work: Workload, trials: list[Recipe]) -> list[Workload]:
    """One for each setting of a sweep, or else the recipe's own."""
    settings = {(each.model, each.objective, each.train, each.distill, each.data): each for each in trials}
    only_training = {"evaluate": work.recipe.evaluate} | ({} if work.recipe.distill else {"distill": None})
    return [replace(work, recipe=each.model_copy(update=only_training)) for each in settings.values()] or [
        work
    ]


def _scaling(ledger: Ledger, workloads: list[Workload]) -> list[Scaling]:
    """For one GPU, a node, twice that and so on up to one row a GPU, and for the planned number."""
    work, train = ledger.work.for_stage(False), ledger.work.recipe.train
    doubled = (work.layout.gpus_per_node * 2**power for power in range(train.batch.bit_length()))
    counts = {1, work.layout.workers, *(count for count in doubled if count <= train.batch)}
    steps = range(max(1, train.steps))
    fitting = {count for count in counts if all(fits_on(each.on(count), ledger.gpu) for each in workloads)}
    return scaling({count: ledger.step_hours(work.on(count), steps, "train") for count in counts}, fitting)


def _sweep_warnings(recipe: Recipe) -> Iterator[str]:
    if recipe.sweep is None:
        return
    if recipe.sweep.asha or recipe.sweep.budget.worker_hours:
        yield "Each trial is priced to its last step. ASHA or the budget will stop some sooner."
    if recipe.sweep.search == "optuna":
        yield "A trial that the search has yet to choose is priced as a random draw from the space."
    if any(key.startswith("data") for key in recipe.sweep.space):
        yield "The sweep varies the data. The vocabulary and the shards here are those of its base recipe."


def _tokens(tasks: list[PlannedTask], is_sweep: bool) -> Tokens:
    runs = [task.tokens or 0 for task in tasks if task.kind == "train"]
    train = sum(runs) if is_sweep else runs[0]
    distill = sum(task.tokens or 0 for task in tasks if task.kind == "distill" and not task.baseline)
    left, corpus = sum(task.tokens_left or 0 for task in tasks if task.steps), tasks[0]
    epochs = runs[0] / corpus.tokens if corpus.tokens and runs else None
    return Tokens(train, distill, left, corpus.tokens, corpus.tokens_estimated, epochs)


def _cost(tasks: list[PlannedTask], ledger: Ledger, price: float | None) -> Expense:
    left = sum(task.gpu_hours_left for task in tasks)
    unprepared = sum(task.tokens_left or 0 for task in tasks if task.kind == "prepare")
    return Expense(
        flops=sum(task.flops for task in tasks),
        gpu_hours=sum(task.gpu_hours for task in tasks),
        gpu_hours_left=left,
        hours_left=sum(task.gpu_hours_left / (task.workers or ledger.work.layout.workers) for task in tasks),
        prepare_core_hours_left=unprepared / _PREPARED_TOKENS_A_CORE_SECOND / 3600,
        price_left=None if price is None else price * left,
        peak_tflops=ledger.gpu.peak(ledger.work.precision) / 1e12,
        assumed_utilisation=None if ledger.throughputs else ledger.utilisation,
        measured=list(ledger.throughputs.values()),
    )
