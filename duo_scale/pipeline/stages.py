"""A launch's stages, and the two that need no workers: preparing, and concluding with the report."""

from collections.abc import Sequence

import yaml

from duo_scale.backends.base import Work
from duo_scale.backends.slurm.rank import JobSpec, supervising_job
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Recipe
from duo_scale.data.encoding import ProcessPool
from duo_scale.errors import StoppedError
from duo_scale.pipeline import preflight
from duo_scale.pipeline.artifacts import Artifacts, Placeholders
from duo_scale.pipeline.evaluation import EvaluationRequest, JudgeRequest, SampleRequest
from duo_scale.pipeline.free_names import free_names
from duo_scale.pipeline.requests import ReproduceRequest, Request, SweepRequest, request_of
from duo_scale.recipes.load import as_written
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Launch
from duo_scale.registry.sweeps import WINNER, SweepFolder
from duo_scale.report.page import write_report
from duo_scale.runtime.processes import available_cores
from duo_scale.runtime.progress import ProgressSink
from duo_scale.sweeps.ranking import rank
from duo_scale.tasks.run import tasks_of
from duo_scale.tasks.specs import Task, TaskList, TrialTask, whole_trials

# All rounds of distillation share a stage: on SLURM each would otherwise wait in the queue again.
_STAGES = ("prepare", "train", "distill", "evaluate", "baselines", "shared", "trials", "report")


def work_left(request: Request, tasks: Sequence[Task] | None, registry: Registry) -> Work | None:
    """Returns the work that is left, or None if all is done. `tasks` is None until the data is prepared."""
    remaining = [task for task in tasks or () if not task.is_done(registry)]
    if tasks is not None and not remaining:
        return None
    if isinstance(request, SweepRequest):
        return _sweep_left(request, remaining)
    needed = {task.stage for task in remaining} or _stages_expected(request, registry)
    if isinstance(request, ReproduceRequest):
        needed.add("report")
    return Work(request.resources, sorted(needed, key=_STAGES.index), most_workers=_most_workers(request))


def _sweep_left(request: SweepRequest, remaining: list[Task]) -> Work:
    """Returns a sweep's work. `remaining` is empty if its data is not yet prepared."""
    tasks = remaining or request.tasks(Placeholders())
    arrays: dict[str, list[str]] = {}
    for task in tasks:
        if isinstance(task, TrialTask):
            arrays.setdefault(task.stage, []).append(task.trial.run)
    stages = {"report", *(task.stage for task in tasks)}
    if not remaining:
        stages.add("prepare")
    longest = max(map(len, arrays.values()), default=1)
    concurrency = min(longest, request.concurrency or longest)
    return Work(request.resources, sorted(stages, key=_STAGES.index), arrays, concurrency)


def _most_workers(request: Request) -> dict[str, int]:
    """Returns the most workers that each stage can use.

    A worker beyond one for each row of the batch, or for each sample, would only compute padding.
    """
    if isinstance(request, SampleRequest):
        return {"evaluate": request.settings.rows}
    if isinstance(request, JudgeRequest) and request.draws:
        return {"evaluate": max(settings.rows for settings in request.draws)}
    # Sorted, so that each stage is left with its largest batch.
    runs = sorted((task for task in request.runs.values() if not task.baseline), key=lambda task: task.batch)
    return {task.stage: task.batch for task in runs}


def _stages_expected(request: Request, registry: Registry) -> set[str]:
    """Returns the stages that a request will need, before its tasks are known."""
    stages = {"prepare"}
    if isinstance(request, ReproduceRequest | EvaluationRequest):
        stages.add("evaluate")
    # A baseline's stage also evaluates it, so it is needed even if the run has finished.
    return stages | {
        task.stage for task in request.runs.values() if task.baseline or not task.is_done(registry)
    }


def prepare(launch: Launch, request: Request, report: ProgressSink, stop: Stop) -> Sequence[Task]:
    """Returns the launch's tasks. Once they are written, no later stage needs the text or the network."""
    if listed := TaskList.find(launch.store, TaskList.NAME):
        return listed.tasks
    registry = Registry(launch.root)
    with stop.at_once():
        tasks = request.tasks(Artifacts(registry, ProcessPool(available_cores()), report))
    free_names(tasks, registry, launch.id)
    assign(launch, request, tasks, registry)
    return tasks


def assign(launch: Launch, request: Request, tasks: Sequence[Task], registry: Registry) -> None:
    """Checks the tasks, registers their runs, and stores the tasks with the launch."""
    preflight.check_and_register(request, tasks, registry)
    launch.store.write(TaskList.NAME, TaskList(tasks=list(tasks)).encode())


def conclude(request: Request, registry: Registry) -> None:
    """Writes a sweep's winning recipe and the report, for the requests that have them."""
    if isinstance(request, SweepRequest):
        _write_winner(request.recipe, registry)
    if isinstance(request, ReproduceRequest | SweepRequest):
        write_report(registry)


def run_slurm_job(job: JobSpec) -> None:
    """Prepares or concludes, as the first or the last job of a chain."""
    with supervising_job(job) as (launch, report, stop):
        request = request_of(launch)
        registry = Registry(launch.root)
        if job.stage.name == "prepare":
            prepare(launch, request, report, stop)
            return
        conclude(request, registry)
        # This job follows a sweep's array however that ended, even by scancel.
        for task in whole_trials(tasks_of(launch)):
            if not task.is_done(registry):
                failure = task.folder(registry).failure(task.trial.run)
                if failure is None or failure.launch != launch.id:
                    launch.end(StoppedError(f"the job of trial {task.trial.run} ended before the trial did"))


def _write_winner(recipe: Recipe, registry: Registry) -> None:
    folder = SweepFolder(registry.root, recipe.name)
    ranking = rank(folder, registry)
    winner = next((trial.recipe for trial in folder.trials() if trial.setting == ranking.winner), None)
    if winner is None:
        folder.store.delete(WINNER)
        return
    # The seed and the cadence go back to the user's own, which the sweep changed for its trials.
    own = {"name": f"{recipe.name[:93]}-winner", "seed": recipe.seed, "cadence": recipe.cadence}
    tree = as_written(winner.model_copy(update=own))
    text = yaml.safe_dump({"version": recipe.version, **tree}, sort_keys=False, default_flow_style=None)
    comment = " ".join(f"The winner of sweep {recipe.name}. {ranking.verdict}".split())
    folder.store.write(WINNER, f"# {comment}\n{text}".encode())
