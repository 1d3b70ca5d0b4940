"""Each task of a reproduction: how far it has come, and what is left of it."""

from dataclasses import dataclass, replace
from typing import Literal

from duo_scale.config.recipe import Recipe, Scoring
from duo_scale.pipeline.artifacts import Artifacts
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
from duo_scale.tools.plan.throughput import Measured
from duo_scale.tools.plan.timing import gpu_seconds

State = Literal["done", "started", "to do"]


@dataclass(frozen=True)
class PlannedTask:
    kind: Literal["prepare", "train", "distill", "evaluate", "sample", "judge", "score", "report"]
    name: str
    state: State
    # None where the size of the text is unknown.
    tokens: int | None = 0
    tokens_left: int | None = 0
    tokens_estimated: bool = False
    steps: int | None = None
    steps_done: int | None = None
    flops: float = 0
    gpu_hours: float = 0
    gpu_hours_left: float = 0
    # The run of the baseline that it belongs to.
    baseline: str | None = None
    # Training and distillation may ask for fewer than all.
    workers: int | None = None


@dataclass(frozen=True)
class Ledger:
    work: Workload
    gpu: Gpu
    utilisation: float
    registry: Registry
    runs: dict[str, Run]  # those that exist and are this recipe's
    throughputs: dict[str, Measured]  # of "train" and "distill"
    # With this, each training step is scaled by the timed step that is nearest in size.
    pace: Pace | None = None

    def of(self, recipe: Recipe) -> "Ledger":
        """For another method on the same hardware."""
        return self if recipe == self.work.recipe else replace(self, work=replace(self.work, recipe=recipe))

    def _slowdown(self, kind: str) -> float:
        """A kind of task that has logged no speed is taken to be as far from the model as one that has."""
        throughput = self.throughputs.get(kind) or next(iter(self.throughputs.values()), None)
        return throughput.slowdown if throughput else 1

    def _hours(self, flops: Flops, kind: str) -> float:
        return (
            self._slowdown(kind)
            * flops.seconds_at_peak(self.gpu, self.work.precision)
            / self.utilisation
            / 3600
        )

    def step_hours(self, work: Workload, steps: range, kind: str) -> float:
        distilling = kind == "distill"
        seconds = gpu_seconds(work, steps, distilling, self.gpu, self.utilisation)
        if self.pace:
            return self.pace.nearest(work, distilling, self.gpu).slowdown * seconds / 3600
        return self._slowdown(kind) * seconds / 3600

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
        recipe, run, (first, last) = self.work.recipe, self.runs.get(task.run), task.steps
        first = max(first, shared_steps)
        distill = recipe.distill if task.round else None
        kind: Literal["train", "distill"] = "distill" if distill else "train"
        step, a_step = max(first, run.step if run else 0), (distill or recipe.train).batch * self.work.length
        rows, every = recipe.cadence.validation_rows, recipe.cadence.validate_every
        work = self.work.for_stage(bool(distill))
        validating = compute.scoring(work, min(rows, validation.rows or rows), Scoring()).network

        def validations(start: int) -> Flops:
            return Flops(validating * ((last - 1) // every - start // every + 1 if start < last else 0))

        def hours_from(start: int) -> float:
            return self.step_hours(work, range(start, last), kind) + self._hours(validations(start), kind)

        return PlannedTask(
            kind,
            task.run,
            "done" if run and run.finished else "started" if step > first else "to do",
            tokens=max(0, last - first) * a_step,
            tokens_left=max(0, last - step) * a_step,
            steps=last - first,
            steps_done=step - first,
            flops=compute.training(work, range(first, last), bool(distill)).total + validations(first).total,
            gpu_hours=hours_from(first),
            gpu_hours_left=hours_from(step),
            workers=work.layout.workers,
        )

    def evaluate(self, task: EvaluateTask, item: InventoryItem) -> PlannedTask:
        entry, data = self._entry(task.ref), item.data
        done = bool(entry and data and task.stored(entry, data))
        flops = compute.scoring(self.work, item.rows, task.settings) if item.rows else Flops()
        name = f"{item.name} ({task.settings.protocol})"
        return self._whole("evaluate", name, done, self._tokens(item), flops, estimated=data is None)

    def sample(self, task: SampleTask) -> PlannedTask:
        entry, settings = self._entry(task.ref), task.settings
        # Listed and not read: each holds megabytes of tokens.
        done = entry is not None and task.key(entry) in entry.run.result_keys(SampleResult)
        name, tokens = task.title, settings.count * self.work.length
        return self._whole("sample", name, done, tokens, compute.sampling(self.work, settings))

    def judge(self, task: JudgeTask | MetricTask | JudgeRealTask, parameters: int) -> PlannedTask:
        if isinstance(task, JudgeRealTask):
            ref, name, rows = task.ref, "real text", task.real.count
        else:
            ref, name, rows = task.samples.ref, task.samples.title, task.samples.settings.count
        name += f", {task.metric}" if isinstance(task, MetricTask) else ""
        entry = self._entry(ref)
        if entry and not isinstance(task, JudgeTask) and task.real:
            # The request knew the held-out rows only by name.
            held_out = entry.run.record.validation_data
            text = held_out and Artifacts(self.registry).text_in(held_out.ref)
            task = task.model_copy(update={"real": task.real.model_copy(update={"data": text})})
            entry = entry if text else None
        done = entry is not None and task.is_done(self.registry)
        return self._whole(
            "judge", name, done, rows * self.work.length, compute.judging(self.work, rows, parameters)
        )

    def questions(self, asked: Questions, train: InventoryItem) -> PlannedTask:
        """Priced as if none had been answered yet."""
        tokens, flops = cost_of(asked, self.work, bool(train.data and train.data.pair_share > 0.5))
        return self._whole("score", asked.name, False, tokens, Flops(flops), estimated=True)

    def _whole(
        self,
        kind: Literal["evaluate", "sample", "judge", "score"],
        name: str,
        done: bool,
        tokens: int | None,
        flops: Flops,
        estimated: bool = False,
    ) -> PlannedTask:
        """A task that saves nothing until its end."""
        hours = self._hours(flops, kind)
        return PlannedTask(
            kind,
            name,
            "done" if done else "to do",
            tokens=tokens,
            tokens_left=0 if done else tokens,
            tokens_estimated=estimated,
            flops=flops.total,
            gpu_hours=hours,
            gpu_hours_left=0 if done else hours,
        )
