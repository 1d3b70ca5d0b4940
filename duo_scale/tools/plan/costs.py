"""Each task of a reproduction: how far it has come, and what the rest of it costs."""

from dataclasses import dataclass, replace
from typing import Literal

from duo_scale.config.recipe import Recipe, Scoring
from duo_scale.evaluation.metrics import GradientMoment, Metric
from duo_scale.pipeline.artifacts import Artifacts
from duo_scale.recipes.components import class_of
from duo_scale.registry.catalog import Entry, Registry, run_of
from duo_scale.registry.results import SampleResult
from duo_scale.registry.run import Run
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.workload import Workload
from duo_scale.tasks.evaluation_specs import EvaluateTask, JudgeRealTask, JudgeTask, MetricTask, SampleTask
from duo_scale.tasks.specs import TrainTask
from duo_scale.tools.plan import compute
from duo_scale.tools.plan.compute import Flops
from duo_scale.tools.plan.inventory import InventoryItem
from duo_scale.tools.plan.pace import Pace
from duo_scale.tools.plan.questions import Questions, cost_of
from duo_scale.tools.plan.throughput import MeasuredSpeed, step_kind
from duo_scale.tools.plan.timing import gpu_seconds

State = Literal["done", "started", "to do"]


@dataclass(frozen=True)
class PlannedTask:
    """One task's progress and cost."""

    kind: Literal["prepare", "train", "distill", "evaluate", "sample", "judge", "score", "report"]
    name: str
    state: State
    # These are None where the size of the text is unknown.
    tokens: int | None = 0
    tokens_left: int | None = 0
    tokens_estimated: bool = False
    steps: int | None = None
    steps_done: int | None = None
    flops: float = 0
    gpu_hours: float = 0
    gpu_hours_left: float = 0
    # The run of the baseline that the task belongs to.
    baseline: str | None = None
    # Training and distillation may ask for fewer than all the workers.
    workers: int | None = None


@dataclass(frozen=True)
class CostTable:
    """Prices the tasks of one recipe on one kind of GPU."""

    work: Workload
    gpu: Gpu
    utilisation: float
    registry: Registry
    # The recipe's runs that already exist.
    runs: dict[str, Run]
    # The speeds that have been measured, by `step_kind`.
    speeds: dict[str, MeasuredSpeed]
    # With this, each training step is scaled by the timed step that is nearest in size.
    pace: Pace | None = None

    def for_recipe(self, recipe: Recipe) -> "CostTable":
        """Returns the table of another recipe on the same hardware."""
        return replace(self, work=self.work.with_recipe(recipe))

    def _slowdown(self, kind: str) -> float:
        """Returns how many times as long this kind of work takes as the plan's model says.

        A kind that has logged no speed borrows the figure of one that has.
        """
        speed = self.speeds.get(kind) or next(iter(self.speeds.values()), None)
        return speed.slowdown if speed else 1

    def _hours(self, flops: Flops, kind: str) -> float:
        seconds = flops.seconds_at_peak(self.gpu, self.work.precision) / self.utilisation
        return self._slowdown(kind) * seconds / 3600

    def step_hours(self, work: Workload, steps: range, distilling: bool) -> float:
        """Returns the GPU hours of these steps, without their validations."""
        if self.pace:
            slowdown = self.pace.nearest(work, distilling, self.gpu).slowdown
        else:
            slowdown = self._slowdown(step_kind(work, distilling))
        return slowdown * gpu_seconds(work, steps, distilling, self.gpu, self.utilisation) / 3600

    def _entry(self, ref: str) -> Entry | None:
        return self.registry.find_entry(ref) if run_of(ref) in self.runs else None

    def _tokens(self, item: InventoryItem) -> int | None:
        return None if item.rows is None else item.rows * self.work.length

    def prepare(self, item: InventoryItem) -> PlannedTask:
        tokens = self._tokens(item)
        if item.data:
            return PlannedTask("prepare", item.name, "done", tokens)
        return PlannedTask("prepare", item.name, "to do", tokens, tokens, tokens_estimated=True)

    def train(self, task: TrainTask, validation: InventoryItem, shared_steps: int = 0) -> PlannedTask:
        """Prices a run or a round, without the first `shared_steps`, which another trial trains for it."""
        distilling = bool(task.round)
        work = self.work.for_stage(distilling)
        run = self.runs.get(task.run)
        first, last = task.steps
        first = max(first, shared_steps)
        reached = max(first, run.step) if run else first
        tokens_a_step = task.batch * work.length

        cadence = work.recipe.cadence
        rows = min(cadence.validation_rows, validation.rows or cadence.validation_rows)
        one_validation = compute.scoring(work, rows, Scoring()).network

        def validations_from(start: int) -> Flops:
            if start >= last:
                return Flops()
            before_the_end = (last - 1) // cadence.validate_every - start // cadence.validate_every
            return Flops((before_the_end + 1) * one_validation)

        def hours_from(start: int) -> float:
            validating = self._hours(validations_from(start), step_kind(work, distilling))
            return self.step_hours(work, range(start, last), distilling) + validating

        state: State = "started" if reached > first else "to do"
        if run and run.finished:
            state = "done"
        return PlannedTask(
            "distill" if distilling else "train",
            task.run,
            state,
            tokens=max(0, last - first) * tokens_a_step,
            tokens_left=max(0, last - reached) * tokens_a_step,
            steps=last - first,
            steps_done=reached - first,
            flops=compute.training(work, range(first, last), distilling).total
            + validations_from(first).total,
            gpu_hours=hours_from(first),
            gpu_hours_left=hours_from(reached),
            workers=work.layout.workers,
        )

    def evaluate(self, task: EvaluateTask, item: InventoryItem) -> PlannedTask:
        entry = self._entry(task.ref)
        done = bool(entry and item.data and task.stored(entry, item.data))
        flops = compute.scoring(self.work, item.rows, task.settings) if item.rows else Flops()
        name = f"{item.name} ({task.settings.protocol})"
        tokens = self._tokens(item)
        return self._all_or_nothing("evaluate", name, done, tokens, flops, estimated=item.data is None)

    def sample(self, task: SampleTask) -> PlannedTask:
        entry = self._entry(task.ref)
        # The results are listed and not read, as each holds megabytes of tokens.
        done = entry is not None and task.key(entry) in entry.run.result_keys(SampleResult)
        tokens = task.settings.count * self.work.length
        flops = compute.sampling(self.work, task.settings)
        return self._all_or_nothing("sample", task.title, done, tokens, flops)

    def judge(self, task: JudgeTask | MetricTask | JudgeRealTask, parameters: int) -> PlannedTask:
        """Prices a task for a judge that has so many parameters."""
        if isinstance(task, JudgeRealTask):
            ref = task.ref
            name = "real text"
            rows = task.real.count
        else:
            ref = task.samples.ref
            name = task.samples.title
            rows = task.samples.settings.count
        gradients = Flops()
        if isinstance(task, MetricTask):
            name += f", {task.metric}"
            if task.real and issubclass(class_of(Metric, task.metric), GradientMoment):
                # Each sample is paired with a real row.
                gradients = compute.judge_gradients(self.work, 2 * min(rows, task.real.count), parameters)
        return self._all_or_nothing(
            "judge",
            name,
            self._is_judged(task, ref),
            rows * self.work.length,
            compute.judging(self.work, rows, parameters),
            on_first_worker=gradients,
        )

    def _is_judged(self, task: JudgeTask | MetricTask | JudgeRealTask, ref: str) -> bool:
        entry = self._entry(ref)
        if entry is None:
            return False
        if not isinstance(task, JudgeTask) and task.real:
            # The request knew the held-out rows only by name.
            held_out = entry.run.record.validation_data
            text = Artifacts(self.registry).text_in(held_out.ref) if held_out else None
            if text is None:
                return False
            task = task.model_copy(update={"real": task.real.model_copy(update={"data": text})})
        return task.is_done(self.registry)

    def score(self, questions: Questions, train: InventoryItem) -> PlannedTask:
        """Prices the questions as if none had been answered yet."""
        trained_on_pairs = train.data is not None and train.data.pair_share > 0.5
        tokens, flops = cost_of(questions, self.work, trained_on_pairs)
        return self._all_or_nothing("score", questions.name, False, tokens, Flops(flops), estimated=True)

    def _all_or_nothing(
        self,
        kind: Literal["evaluate", "sample", "judge", "score"],
        name: str,
        done: bool,
        tokens: int | None,
        flops: Flops,
        estimated: bool = False,
        on_first_worker: Flops | None = None,
    ) -> PlannedTask:
        """Prices a task that saves nothing until its end."""
        serial = on_first_worker or Flops()
        # While the first worker computes alone, the others wait and are paid for too.
        hours = self._hours(flops, kind) + self.work.layout.workers * self._hours(serial, kind)
        return PlannedTask(
            kind,
            name,
            "done" if done else "to do",
            tokens=tokens,
            tokens_left=0 if done else tokens,
            tokens_estimated=estimated,
            flops=flops.total + serial.total,
            gpu_hours=hours,
            gpu_hours_left=0 if done else hours,
        )
