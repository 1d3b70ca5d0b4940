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
from duo_scale.registry.spending import SpendingCap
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
from duo_scale.tools.plan.cap import PlannedCap, planned_cap
from duo_scale.tools.plan.costs import CostTable, PlannedTask
from duo_scale.tools.plan.fit import MemoryPlan, fit, fits_on
from duo_scale.tools.plan.inventory import Inventory
from duo_scale.tools.plan.judges import PlannedJudge, planned_judge
from duo_scale.tools.plan.pace import Pace
from duo_scale.tools.plan.questions import Questions
from duo_scale.tools.plan.storage import Storage, planned_storage
from duo_scale.tools.plan.throughput import MeasuredSpeed, logged_speed, rehearsed_speed, step_kind
from duo_scale.tools.plan.timing import Scaling, recommended, scaling
from duo_scale.tools.plan.warnings import checkpoint_warnings, plan_warnings, sweep_warnings

# This was measured with GPT-2's tokenizer: see docs/performance.md.
_PREPARED_TOKENS_A_CORE_SECOND = 260_000


@dataclass(frozen=True)
class Hardware:
    """The GPUs that a plan is made for."""

    gpu: Gpu
    workers: int
    nodes: int
    mesh: tuple[int, ...]
    precision: str


@dataclass(frozen=True)
class TokenCounts:
    """The tokens that are trained on, and those that the corpus holds."""

    train: int
    distill: int
    left: int  # of both, with those of the baselines
    corpus: int | None
    corpus_estimated: bool
    epochs: float | None


@dataclass(frozen=True)
class TotalCost:
    """The cost of all the tasks together."""

    flops: float
    gpu_hours: float
    gpu_hours_left: float
    hours_left: float  # on all the workers
    prepare_core_hours_left: float
    price_left: float | None
    peak_tflops: float
    # The hours rest on either the assumed utilisation or the measured speeds.
    assumed_utilisation: float | None
    measured: list[MeasuredSpeed]


@dataclass(frozen=True)
class Saving:
    """What a sweep does not train, because its trials share their first steps."""

    steps: int
    gpu_hours: float


@dataclass(frozen=True)
class Plan:
    """All that `plan` shows. The names of the fields are the keys of its JSON."""

    name: str
    root: str
    parameters: int
    vocabulary: int
    vocabulary_assumed: bool
    length: int
    hardware: Hardware
    tasks: list[PlannedTask]
    tokens: TokenCounts
    storage: Storage
    memory: MemoryPlan
    cost: TotalCost
    cap: PlannedCap | None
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
    """Plans a recipe or a sweep.

    The speed comes from `utilisation` or `pace`. Without them it is one that the runs have logged on GPUs, or
    else it is assumed.
    """
    _check_options(gpu, utilisation, price, pace)
    site = site or SlurmSite()
    card, card_warnings = _choose_card(gpu, site, pace)
    request = SweepRequest.of(registry, recipe) if recipe.sweep else ReproduceRequest(recipe=recipe)
    chosen = Artifacts(registry).chosen(recipe.name) if recipe.sweep else {}
    if isinstance(request, SweepRequest):
        recipe = _sweep_recipe(request, recipe)
    layout = Layout(
        recipe.resources.workers or site.gpus_per_node or cluster.DEFAULT_WORKERS,
        gpus_per_node or site.workers_per_node or site.gpus_per_node or cluster.DEFAULT_GPUS_PER_NODE,
    )

    runs, name_clashes = _existing_runs(runs_in(request.tasks(Placeholders(chosen=chosen))), registry)
    inventory = Inventory(recipe, registry, runs.get(recipe.name), list(runs))
    work = Workload(recipe, inventory.vocabulary, layout, usable_bytes=card.usable_bytes)
    speeds: dict[str, MeasuredSpeed] = {}
    if pace:
        speeds = {"train": pace.nearest(work.for_stage(distilling=False), False, card)}
    elif utilisation is None:
        speeds = _logged_speeds(request.runs, runs, work, registry, card)
    costs = CostTable(work, card, utilisation or cluster.DEFAULT_UTILISATION, registry, runs, speeds, pace)

    judge = planned_judge(work, registry)
    specs = request.tasks(Placeholders(judge.key, chosen))
    trial_tasks = [spec for spec in specs if isinstance(spec, TrialTask)]
    trials = [task for task in trial_tasks if not task.followers]
    followers = [follower for task in trial_tasks for follower in task.followers]
    if trials:
        specs = [*runs_in(specs).values(), *(part for trial in trials for part in scoring_tasks(trial))]

    tasks = [costs.prepare(item) for item in inventory.items]
    tasks += _priced(specs, costs, inventory, judge, followers)
    if not name_clashes:
        tasks = _with_ended_trials(tasks, trials, registry)
    tasks += [costs.score(asked, inventory.train) for asked in questions]
    is_reported = all(task.state == "done" for task in tasks) and registry.root.exists(PAGE)
    tasks.append(PlannedTask("report", PAGE, "done" if is_reported else "to do"))

    workloads = _distinct_workloads(work, [task.trial.recipe for task in trials])
    memory_plans = [fit(workload, card) for workload in workloads]
    worker_counts = _scaling(costs, workloads)
    first_run = next(task for task in tasks if task.kind in ("train", "distill"))
    return Plan(
        name=recipe.name,
        root=registry.root.url,
        parameters=work.parameters,
        vocabulary=work.vocabulary,
        vocabulary_assumed=inventory.vocabulary_is_assumed,
        length=work.length,
        hardware=Hardware(card, layout.workers, layout.nodes, layout.mesh, work.precision),
        tasks=tasks,
        tokens=_token_counts(tasks, bool(recipe.sweep)),
        storage=planned_storage(work, specs, inventory, registry.root, judge),
        memory=max(memory_plans, key=lambda memory: memory.peak_bytes),
        cost=_total_cost(tasks, costs, price),
        cap=_cap(recipe, list(runs), tasks, registry),
        scaling=worker_counts,
        recommended_workers=recommended(worker_counts),
        saving=_saving(followers, costs),
        warnings=[
            *name_clashes,
            *card_warnings,
            *(pace.warnings(work) if pace else []),
            *inventory.warnings,
            *judge.warnings,
            *plan_warnings(work, inventory),
            *checkpoint_warnings(work, first_run.gpu_hours),
            *sweep_warnings(recipe),
        ],
    )


def _check_options(
    gpu: str | None, utilisation: float | None, price: float | None, pace: Pace | None
) -> None:
    if pace and (utilisation is not None or gpu):
        raise UserError("--pace gives the GPU and its speed; leave out --gpu and --utilisation")
    if utilisation is not None and not 0.001 <= utilisation <= 1:
        raise UserError("--utilisation is a share of the GPU's peak rate: give 0.001 to 1, such as 0.3")
    if price is not None and not 0 <= price < math.inf:
        raise UserError("--price is what a GPU hour costs: give a number of 0 or more")


def _choose_card(gpu: str | None, site: SlurmSite, pace: Pace | None) -> tuple[Gpu, list[str]]:
    """Returns the GPU to plan for, and a warning if the site names one that is not known."""
    if pace:
        return pace.gpu, []
    if name := gpu or cluster.card_named(site.gpu_type or site.constraint):
        return cluster.find_gpu(name), []
    warnings = [f"The site's {site.gpu_type} is no known card; give --gpu."] if site.gpu_type else []
    return cluster.find_gpu(cluster.DEFAULT_GPU), warnings


def _sweep_recipe(request: SweepRequest, recipe: Recipe) -> Recipe:
    """Returns the sweep's recipe with only the stages that its trials and their ranking need."""
    judge = recipe.evaluate.judge if request.needs_judge else None
    evaluate = recipe.evaluate.model_copy(update={"judge": judge, "sample_steps": (1,), "zero_shot": {}})
    distill = request.recipe.distill if request.sweep.distils else None
    changes = {"evaluate": evaluate, "resources": request.resources, "distill": distill}
    return request.recipe.model_copy(update=changes)


def _existing_runs(wanted: dict[str, TrainTask], registry: Registry) -> tuple[dict[str, Run], list[str]]:
    """Returns the recipe's runs, up to the first whose name another experiment has, and a warning of that."""
    runs: dict[str, Run] = {}
    for name, planned in wanted.items():
        if run := registry.find(name):
            try:
                require_same_settings(run.record, planned.recipe, planned.round)
            except UserError as error:
                if not run.has_saved:
                    continue
                return runs, [f"This is the plan of a new run, because {error}."]
            runs[name] = run
    return runs, []


def _logged_speeds(
    wanted: dict[str, TrainTask], runs: dict[str, Run], work: Workload, registry: Registry, card: Gpu
) -> dict[str, MeasuredSpeed]:
    """Returns the speed of each kind of step that the runs, but no baselines, or a rehearsal have logged."""
    own_recipes = [work.recipe, *work.recipe.for_each_distiller]
    speeds = {}
    for name, task in wanted.items():
        if name in runs and (work.recipe.sweep or task.recipe in own_recipes):
            own_work = work.with_recipe(task.recipe)
            if speed := logged_speed(runs[name], own_work, card):
                speeds[step_kind(own_work, bool(task.round))] = speed
    if not speeds and (speed := rehearsed_speed(work, registry, card)):
        speeds["train"] = speed
    return speeds


def _priced(
    specs: Sequence[Task],
    costs: CostTable,
    inventory: Inventory,
    judge: PlannedJudge,
    followers: list[Follower],
) -> Iterator[PlannedTask]:
    """Prices each task that uses a GPU, by the recipe of the run that it belongs to."""
    by_run = {spec.run: costs.for_recipe(spec.recipe) for spec in specs if isinstance(spec, TrainTask)}
    shared_steps = {follower.trial.run: follower.step for follower in followers if not follower.trial.teacher}
    for spec in specs:
        match spec:
            case TrainTask():
                task = by_run[spec.run].train(spec, inventory.validation, shared_steps.get(spec.run, 0))
            case EvaluateTask():
                task = by_run[run_of(spec.ref)].evaluate(spec, inventory.scored_at(spec.data))
            case SampleTask():
                task = by_run[run_of(spec.ref)].sample(spec)
            case JudgeTask() | MetricTask(real=RealText()) | JudgeRealTask():
                task = costs.judge(spec, judge.parameters)
            case _:
                # A metric that needs no judge uses no GPU.
                continue
        yield replace(task, baseline=getattr(spec, "baseline", None))


def _with_ended_trials(
    tasks: list[PlannedTask], trials: list[TrialTask], registry: Registry
) -> list[PlannedTask]:
    """Marks the trials that have ended as done, since one that was stopped early has no finished run."""
    ended = {task.trial.run for task in trials if task.is_done(registry)}
    return [
        replace(task, state="done", tokens_left=0, gpu_hours_left=0) if task.name in ended else task
        for task in tasks
    ]


def _saving(followers: list[Follower], costs: CostTable) -> Saving:
    hours = 0.0
    for follower in followers:
        work = costs.work.with_recipe(follower.trial.recipe)
        hours += costs.step_hours(work, range(follower.step), distilling=bool(follower.trial.teacher))
    return Saving(sum(follower.step for follower in followers), hours)


def _distinct_workloads(work: Workload, trials: list[Recipe]) -> list[Workload]:
    """Returns a workload for each setting of a sweep, or the recipe's own if there are no trials."""
    if not trials:
        return [work]
    by_settings = {
        (trial.model, trial.objective, trial.train, trial.distill, trial.data): trial for trial in trials
    }
    changes: dict[str, object] = {"evaluate": work.recipe.evaluate}
    if work.recipe.distill is None:
        changes["distill"] = None
    return [work.with_recipe(trial.model_copy(update=changes)) for trial in by_settings.values()]


def _scaling(costs: CostTable, workloads: list[Workload]) -> list[Scaling]:
    """Compares the planned number of GPUs with one, a node, two nodes and so on, up to one row a GPU."""
    work = costs.work.for_stage(distilling=False)
    train = work.recipe.train
    doubled = (work.layout.gpus_per_node * 2**power for power in range(train.batch.bit_length()))
    counts = {1, work.layout.workers, *(count for count in doubled if count <= train.batch)}
    steps = range(max(1, train.steps))
    gpu_hours = {count: costs.step_hours(work.on(count), steps, distilling=False) for count in counts}
    fitting = {count for count in counts if all(fits_on(other.on(count), costs.gpu) for other in workloads)}
    return scaling(gpu_hours, fitting)


def _token_counts(tasks: list[PlannedTask], is_sweep: bool) -> TokenCounts:
    corpus = tasks[0]
    # The main run comes first, and any baselines after it.
    by_run = [task.tokens or 0 for task in tasks if task.kind == "train"]
    return TokenCounts(
        train=sum(by_run) if is_sweep else by_run[0],
        distill=sum(task.tokens or 0 for task in tasks if task.kind == "distill" and not task.baseline),
        left=sum(task.tokens_left or 0 for task in tasks if task.steps),
        corpus=corpus.tokens,
        corpus_estimated=corpus.tokens_estimated,
        epochs=by_run[0] / corpus.tokens if corpus.tokens and by_run else None,
    )


def _cap(recipe: Recipe, runs: list[str], tasks: list[PlannedTask], registry: Registry) -> PlannedCap | None:
    gpu_hours = recipe.resources.max_gpu_hours
    if gpu_hours is None:
        return None
    spent = SpendingCap(gpu_hours=gpu_hours, runs=runs).hours_spent(registry)
    return planned_cap(gpu_hours, spent, tasks, is_sweep=bool(recipe.sweep))


def _total_cost(tasks: list[PlannedTask], costs: CostTable, price: float | None) -> TotalCost:
    left = sum(task.gpu_hours_left for task in tasks)
    unprepared = sum(task.tokens_left or 0 for task in tasks if task.kind == "prepare")
    return TotalCost(
        flops=sum(task.flops for task in tasks),
        gpu_hours=sum(task.gpu_hours for task in tasks),
        gpu_hours_left=left,
        hours_left=sum(task.gpu_hours_left / (task.workers or costs.work.layout.workers) for task in tasks),
        prepare_core_hours_left=unprepared / _PREPARED_TOKENS_A_CORE_SECOND / 3600,
        price_left=None if price is None else price * left,
        peak_tflops=costs.gpu.peak(costs.work.precision) / 1e12,
        assumed_utilisation=None if costs.speeds else costs.utilisation,
        measured=list(costs.speeds.values()),
    )
