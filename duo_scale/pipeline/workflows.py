"""What the commands do: check, prepare, and launch the tasks that remain."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.config.recipe import Recipe, Resources, Sampling, Scoring
from duo_scale.config.source import Source
from duo_scale.data.encoding import Pool, ProcessPool
from duo_scale.data.prepare import Preparation, Text
from duo_scale.data.shards import DataRef, Dataset, require_same_tokenizer
from duo_scale.data.splits import PlannedData, Splits, find_prepared, make_splits, plan_splits
from duo_scale.errors import SourceMissingError, UserError
from duo_scale.launch.backends import Backend, Launcher
from duo_scale.launch.in_process import torchrun_rank
from duo_scale.pipeline import graph, preflight
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import BoundResult, SampleResult
from duo_scale.runtime.processes import available_cores
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.sample import prompt_tokens
from duo_scale.tasks.specs import EvaluateTask, SampleTask, Task, TrainTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    registry: Registry
    backend: Backend | None
    report: ProgressSink

    def reproduce(self, recipe: Recipe) -> list[Task]:
        launcher = self._begin(recipe, {recipe.name: None, **_rounds(recipe)})
        tasks = graph.reproduction(recipe, self._prepare(recipe, recipe.name))
        self._train(tasks, launcher)
        return tasks

    def train(self, recipe: Recipe, until: int | None = None) -> Entry:
        launcher = self._begin(recipe, {recipe.name: None})
        data = self._prepare(recipe, recipe.name)
        self._train([TrainTask(run=recipe.name, recipe=recipe, data=data, until=until)], launcher)
        return self.registry.resolve(recipe.name)

    def distill(self, recipe: Recipe, teacher: Entry, until: int | None = None) -> Entry:
        if recipe.distill is None:
            raise UserError(
                "the recipe has no distill section; add one, or pass --set 'distill={}' for the paper's"
            )
        # A student is a copy of its teacher, whatever network the recipe describes.
        recipe = recipe.model_copy(update={"model": teacher.run.record.recipe.model})
        launcher = self._begin(recipe, _rounds(recipe))
        tasks = graph.distillation(recipe, self._prepare(recipe, teacher.run.name), teacher.ref)
        if until is not None:
            tasks = [task.model_copy(update={"until": until}) for task in tasks if task.steps[0] < until]
        self._train(tasks, launcher)
        return self.registry.resolve(tasks[-1].run)

    def evaluate(
        self, entry: Entry, sources: list[Source], settings: Scoring, resources: Resources
    ) -> BoundResult:
        launcher = Launcher.choose(self.backend, resources, cpu_workers=1)
        data = self._evaluation_data(entry, sources)
        require_same_tokenizer(Dataset.open(self.registry.root, data), entry.run.record.tokenizer, entry.ref)
        task = EvaluateTask(ref=entry.ref, data=data, settings=settings, resources=resources)
        self._launch([task], launcher)
        result = task.result(self.registry)
        assert result is not None
        return result

    def sample(self, entry: Entry, settings: Sampling, resources: Resources) -> SampleResult:
        prompt_tokens(settings.prompt, entry.run.tokenizer(), entry.run.record.recipe.data.length)
        task = SampleTask(ref=entry.ref, settings=settings, resources=resources)
        self._launch([task], Launcher.choose(self.backend, resources, cpu_workers=1))
        result = task.result(self.registry)
        assert result is not None
        return result

    def _begin(self, recipe: Recipe, rounds: dict[str, int | None]) -> Launcher:
        preflight.check_names(recipe, self.registry, rounds)
        return Launcher.choose(self.backend, recipe.resources)

    def _pool(self) -> Pool:
        return ProcessPool(available_cores())

    def _prepare(self, recipe: Recipe, earlier_run: str) -> Splits:
        root = self.registry.root
        try:
            planned = plan_splits(recipe.data, root)
        except SourceMissingError:
            # The text is no longer needed once a run has its shards.
            earlier = self.registry.find(earlier_run)
            if earlier is None or earlier.record.recipe.data != recipe.data:
                raise
            return Splits(train=earlier.record.train_data.ref, validation=earlier.record.validation_data.ref)
        self._wait_for_leader(planned)
        if not all(each.is_ready(root) for each in planned):
            root.check(writable=True)
        make_splits(planned, root, self._pool(), self.report)
        return Splits(train=planned[0].ref, validation=planned[1].ref)

    def _evaluation_data(self, entry: Entry, sources: list[Source]) -> DataRef:
        """The run's validation data, a prepared data set, or text to prepare with the run's tokenizer."""
        record = entry.run.record
        if not sources:
            return record.validation_data.ref
        if prepared := find_prepared(sources):
            return DataRef(url=prepared.store.url)
        preparation = Preparation(
            Text(sources),
            record.recipe.data.length,
            record.tokenizer.file.sha256,
            lambda _: entry.run.tokenizer(),
        )
        planned = PlannedData.in_root(preparation)
        self._wait_for_leader([planned])
        planned.make(self.registry.root, self._pool(), self.report)
        return planned.ref

    def _wait_for_leader(self, planned: Sequence[PlannedData]) -> None:
        """Under torchrun every worker runs the whole command, and only the first prepares."""
        while torchrun_rank() and not all(each.is_ready(self.registry.root) for each in planned):
            time.sleep(1)

    def _train(self, tasks: Sequence[Task], launcher: Launcher) -> None:
        preflight.check_and_register(tasks, self.registry)
        self._launch(tasks, launcher)

    def _launch(self, tasks: Sequence[Task], launcher: Launcher) -> None:
        remaining = [task for task in tasks if not task.is_done(self.registry)]
        if not remaining:
            log.info("Nothing to do: all of it is in %s already.", self.registry.root.url)
            return
        self.registry.root.check(writable=True)
        launcher.run(remaining, self.registry.root, self.report)


def _rounds(recipe: Recipe) -> dict[str, int | None]:
    return {name: number for number, name in enumerate(graph.round_names(recipe), 1)}
