"""Tasks as JSON, and how to tell from the store that one is done."""

import logging
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from duo_scale.config.recipe import Recipe, Resources, Sampling, Scoring
from duo_scale.config.trials import Label, Trial
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.splits import Splits
from duo_scale.errors import DuoScaleError
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.outside import OutsideModel
from duo_scale.registry.records import BoundResult, OutsideResult, QualityResult, SampleResult
from duo_scale.registry.sweeps import SweepFolder, worker_hours
from duo_scale.storage.records import Part, Record, digest

log = logging.getLogger(__name__)


class _Staged(Part):
    """On SLURM a stage is a job. The baselines share the last, so the main results do not wait for them."""

    # The run of the baseline that it belongs to.
    baseline: str | None = None

    @property
    def stage(self) -> str:
        return "baselines" if self.baseline else self._own_stage

    @property
    def _own_stage(self) -> str:
        return "evaluate"


class TrainTask(_Staged):
    """Train a network or, given a round and its teacher, distil one."""

    kind: Literal["train"] = "train"
    run: str
    recipe: Recipe
    data: Splits
    round: int | None = None
    teacher: str | None = None
    until: int | None = None
    # For TensorBoard.
    labels: dict[str, Label] = Field(default_factory=dict)

    @property
    def parent(self) -> str | None:
        return self.teacher if self.round else self.recipe.start_from

    @property
    def steps(self) -> tuple[int, int]:
        if self.round is None or self.recipe.distill is None:
            return int((self.recipe.start_from or "@0").partition("@")[2]), self.recipe.train.steps
        return (self.round - 1) * self.recipe.distill.steps, self.round * self.recipe.distill.steps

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
        paused = self.until is not None and self.until <= run.step and self.until < run.record.last_step
        return paused or run.finished is not None


def _existing_entry(registry: Registry, ref: str) -> Entry | None:
    name, _, step = ref.partition("@")
    run = registry.find(name)
    saved = run is not None and any(str(checkpoint.step) == step for checkpoint in run.checkpoints)
    return registry.resolve(ref) if saved else None


def _result_key(entry: Entry, *inputs: object) -> str:
    return f"{entry.checkpoint.step:09d}-{digest([entry.checkpoint.index.sha256, *inputs])[:16]}"


class EvaluateTask(_Staged):
    kind: Literal["evaluate"] = "evaluate"
    ref: str  # RUN@STEP
    data: DataRef
    settings: Scoring
    resources: Resources
    label: str | None = None

    def key(self, entry: Entry, data: Dataset) -> str:
        return _result_key(entry, self.settings.model_dump(mode="json"), data.fingerprint, self.label)

    def result(self, registry: Registry) -> BoundResult | None:
        if (entry := _existing_entry(registry, self.ref)) is None:
            return None
        return entry.run.find_result(BoundResult, self.key(entry, Dataset.open(registry.root, self.data)))

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class SampleTask(_Staged):
    kind: Literal["sample"] = "sample"
    ref: str  # RUN@STEP
    settings: Sampling
    resources: Resources

    def key(self, entry: Entry) -> str:
        return _result_key(entry, self.settings.model_dump(mode="json"))

    def result(self, registry: Registry) -> SampleResult | None:
        if (entry := _existing_entry(registry, self.ref)) is None:
            return None
        return entry.run.find_result(SampleResult, self.key(entry))

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class JudgeTask(_Staged):
    """Score the samples of an earlier SampleTask."""

    kind: Literal["judge"] = "judge"
    samples: SampleTask
    # RUN@STEP of an autoregressive run, or the key of an outside model.
    judge: str

    @property
    def judge_is_run(self) -> bool:
        return "@" in self.judge

    def key(self, entry: Entry, registry: Registry) -> str | None:
        """None while the judge does not exist."""
        if self.judge_is_run:
            judge = _existing_entry(registry, self.judge)
            weights = judge.checkpoint.index.sha256 if judge else None
        else:
            outside = OutsideModel.find(registry.root, self.judge)
            weights = outside.record.weights_sha256 if outside else None
        return weights and _result_key(entry, self.samples.key(entry), weights)

    def result(self, registry: Registry) -> QualityResult | None:
        entry = _existing_entry(registry, self.samples.ref)
        key = entry and self.key(entry, registry)
        return entry.run.find_result(QualityResult, key) if entry and key else None

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class OutsideTask(_Staged):
    """Score a Hugging Face causal model."""

    kind: Literal["outside"] = "outside"
    model: str  # its key in the root
    data: DataRef
    settings: Scoring

    def key(self, data: Dataset) -> str:
        return digest([self.settings.model_dump(mode="json"), data.fingerprint])[:16]

    def result(self, registry: Registry) -> OutsideResult | None:
        key = self.key(Dataset.open(registry.root, self.data))
        return OutsideModel.open(registry.root, self.model).find_result(OutsideResult, key)

    def is_done(self, registry: Registry) -> bool:
        return self.result(registry) is not None


class TrialTask(Part):
    kind: Literal["trial"] = "trial"
    sweep: str
    trial: Trial
    data: Splits
    rungs: list[int]
    reduction: float
    worker_hours: float | None

    stage: ClassVar[str] = "trials"

    @property
    def training(self) -> TrainTask:
        labels = {"sweep": self.sweep, **self.trial.labels}
        return TrainTask(run=self.trial.run, recipe=self.trial.recipe, data=self.data, labels=labels)

    def is_over_budget(self, registry: Registry) -> bool:
        if self.worker_hours is None:
            return False
        runs = (registry.find(trial.run) for trial in SweepFolder(registry.root, self.sweep).trials())
        return sum(worker_hours(run) for run in runs if run) >= self.worker_hours

    def is_done(self, registry: Registry) -> bool:
        folder = SweepFolder(registry.root, self.sweep)
        if self.training.is_done(registry) or folder.cut_at(self.trial.setting, self.rungs):
            return True
        failure = folder.failure(self.trial.run)
        return (failure is not None and failure.is_final) or self.is_over_budget(registry)

    def fail(self, registry: Registry, launch: str, error: DuoScaleError) -> None:
        log.warning("Trial %s failed, and the others go on: %s", self.trial.run, error)
        SweepFolder(registry.root, self.sweep).note_failure(self.trial.run, launch, error)


Task = TrainTask | EvaluateTask | SampleTask | JudgeTask | OutsideTask | TrialTask


Tasks = list[Annotated[Task, Field(discriminator="kind")]]


class TaskList(Record):
    """A launch's tasks, done or not, written once its data is prepared."""

    FORMAT: ClassVar[str] = "duo-scale/tasks"
    NAME: ClassVar[str] = "tasks.json"

    tasks: Tasks


class Job(Part):
    """The tasks that one group of workers runs in turn."""

    root: str
    launch: str
    device: Literal["cpu", "cuda"]
    tasks: Tasks
