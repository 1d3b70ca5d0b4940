"""Tasks as JSON, and how to tell from the store that one is done."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from duo_scale.config.recipe import Recipe
from duo_scale.config.sweep import Rank
from duo_scale.config.training import Distillation
from duo_scale.data.splits import Splits
from duo_scale.registry.catalog import Registry, judge_sha256
from duo_scale.registry.run import Run
from duo_scale.registry.sweeps import Label, SweepFolder, Trial, worker_hours
from duo_scale.storage.records import Part, Record
from duo_scale.sweeps.early_stopping import EarlyStopping
from duo_scale.sweeps.shared_steps import Follower
from duo_scale.sweeps.status import has_diverged, score_inputs
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    HfScoreTask,
    ItemsTask,
    JudgeRealTask,
    JudgeTask,
    MetricTask,
    RealText,
    SampleTask,
    StagedTask,
)


class TrainTask(StagedTask):
    """Trains a network or, given a round and its teacher, distils one."""

    kind: Literal["train"] = "train"
    run: str
    recipe: Recipe
    data: Splits
    round: int | None = None
    teacher: str | None = None
    # The step at which to pause.
    until: int | None = None
    # A trial's labels are shown in TensorBoard.
    labels: dict[str, Label] = Field(default_factory=dict)

    @property
    def parent(self) -> str | None:
        return self.teacher if self.round else self.recipe.parent

    @property
    def steps(self) -> tuple[int, int]:
        """The step that the run starts from, and its last."""
        if self.round is None or self.recipe.distill is None:
            return int((self.recipe.start_from or "@0").partition("@")[2]), self.recipe.train.steps
        return (self.round - 1) * self.recipe.distill.steps, self.round * self.recipe.distill.steps

    @property
    def batch(self) -> int:
        return (self.recipe.distill if self.round and self.recipe.distill else self.recipe.train).batch

    @property
    def distillation(self) -> Distillation | None:
        """The settings of this round. They count no later rounds, as those do not change this run."""
        if self.round is None or self.recipe.distill is None:
            return None
        return self.recipe.distill.model_copy(update={"rounds": self.round})

    @property
    def final_ref(self) -> str:
        return f"{self.run}@{self.steps[1]}"

    @property
    def _own_stage(self) -> str:
        return "distill" if self.round else "train"

    def is_done(self, registry: Registry) -> bool:
        run = registry.find(self.run)
        if run is None:
            return False
        is_paused = self.until is not None and self.until <= run.step and self.until < run.record.last_step
        return is_paused or run.finished is not None


def rounds_of(recipe: Recipe, data: Splits, teacher: str, distiller: str | None) -> list[TrainTask]:
    """Returns a task for each round of distillation. Each round's student teaches the next."""
    if not (recipe.distill and distiller):
        return []
    tasks = []
    for number in range(1, recipe.distill.rounds + 1):
        name = f"{recipe.name}-{distiller}{number}"
        tasks.append(TrainTask(run=name, recipe=recipe, data=data, round=number, teacher=teacher))
        teacher = tasks[-1].final_ref
    return tasks


class TrialTask(Part):
    """One trial of a sweep or, with `followers`, only the steps that it trains for those too."""

    kind: Literal["trial"] = "trial"
    sweep: str
    trial: Trial
    data: Splits
    rungs: list[int]
    reduction: float
    worker_hours: float | None
    followers: list[Follower] = Field(default_factory=list)
    rank: Rank = Rank(by="bound")
    # The key under which its score is stored. A ranking by the bound stores none.
    scoring: str | None = None
    # The judge and the real text, if the ranking needs them.
    real: RealText | None = None

    @property
    def stage(self) -> str:
        return "shared" if self.followers else "trials"

    @property
    def trainings(self) -> list[TrainTask]:
        """The tasks that train the trial. A trial that distils has one for each round."""
        trial = self.trial
        if trial.teacher:
            tasks = rounds_of(trial.recipe, self.data, trial.teacher, trial.distiller)
        else:
            tasks = [TrainTask(run=trial.run, recipe=trial.recipe, data=self.data)]
        return [task.model_copy(update={"labels": {"sweep": self.sweep, **trial.labels}}) for task in tasks]

    @property
    def training(self) -> TrainTask:
        return self.trainings[-1]

    def folder(self, registry: Registry) -> SweepFolder:
        return SweepFolder(registry.root, self.sweep)

    def early_stopping(self, registry: Registry) -> EarlyStopping:
        return EarlyStopping(self.folder(registry), registry, self.rungs, self.reduction)

    def is_over_budget(self, registry: Registry) -> bool:
        """Says whether the sweep's trials together have used its worker hours."""
        if self.worker_hours is None:
            return False
        names = {name for trial in self.folder(registry).trials() for name in trial.runs}
        runs = [run for run in map(registry.find, names) if run]
        return sum(map(worker_hours, runs)) >= self.worker_hours

    def waiting_followers(self, registry: Registry) -> Iterator[Follower]:
        """Yields the followers that have no steps yet, and can still be given them."""
        own = registry.find(self.trial.run)
        for follower in self.followers:
            run = registry.find(follower.trial.run)
            if self.trial.teacher:
                is_waiting = not (run and run.finished)
            else:
                has_begun = run is not None and bool(run.journal.entries)
                is_waiting = not has_begun and (own is None or _can_lead(own, follower))
            if is_waiting:
                yield follower

    def is_done(self, registry: Registry) -> bool:
        """Says whether the trial is complete, or has been ended by ASHA, the budget or a divergence."""
        folder = self.folder(registry)
        if self.followers:
            is_complete = not any(self.waiting_followers(registry))
        else:
            is_complete = self.training.is_done(registry) and self._is_scored(folder, registry)
        if is_complete or folder.is_stopped_early(self.trial.setting, self.rungs):
            return True
        # A trial that has been trained is scored, whatever the budget.
        run = registry.find(self.trial.run)
        is_trained = run is not None and run.step == run.record.last_step
        is_stopped = self.is_over_budget(registry) and not is_trained
        return is_stopped or has_diverged(self.trial, folder, registry)

    def _is_scored(self, folder: SweepFolder, registry: Registry) -> bool:
        if self.scoring is None:
            return True
        score = folder.score(self.scoring, self.trial.run)
        if score is None or score.inputs != score_inputs(self.trial, registry.get(self.trial.run)):
            return False
        return self.real is None or score.judge_sha256 == judge_sha256(self.real.judge, registry)


def _can_lead(leader: Run, follower: Follower) -> bool:
    """Says whether the leader has, or is yet to make, all the checkpoints that the follower needs."""
    cadence = follower.trial.recipe.cadence
    if leader.record.recipe.cadence != cadence:
        return False
    return leader.step < follower.step or leader.kept_at(follower.step, cadence.keep) is not None


Task = (
    TrainTask
    | EvaluateTask
    | SampleTask
    | JudgeTask
    | JudgeRealTask
    | MetricTask
    | ItemsTask
    | HfScoreTask
    | TrialTask
)


def whole_trials(tasks: Iterable[Task]) -> list[TrialTask]:
    """Returns the tasks that are a sweep's trials, without those that only train shared steps."""
    return [task for task in tasks if isinstance(task, TrialTask) and not task.followers]


Tasks = list[Annotated[Task, Field(discriminator="kind")]]


class TaskList(Record):
    """A launch's tasks, done or not, written once its data is prepared."""

    FORMAT: ClassVar[str] = "duo-scale/tasks"
    VERSION: ClassVar[int] = 3
    NAME: ClassVar[str] = "tasks.json"

    tasks: Tasks
