"""What the commands do: check, prepare, and launch the tasks that remain."""

import logging
from collections.abc import Sequence

from duo_scale.config.recipe import Recipe, Resources, Sampling, Scoring
from duo_scale.config.source import Source
from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.launch.backends import Backend, Launcher
from duo_scale.launch.pools import tokenizing_pool
from duo_scale.pipeline import graph, preflight
from duo_scale.pipeline.supply import Supply
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import BoundResult, SampleResult
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.sample import prompt_tokens
from duo_scale.tasks.specs import EvaluateTask, SampleTask, Task, TrainTask

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, registry: Registry, backend: Backend | None, report: ProgressSink) -> None:
        self.registry, self._backend, self._report = registry, backend, report
        self._supply = Supply(registry, tokenizing_pool("local", None), report)

    def reproduce(self, recipe: Recipe) -> list[Task]:
        launcher = self._begin(recipe, {recipe.name: None, **_rounds(recipe)})
        data = self._supply.splits(recipe, recipe.name)
        tasks = graph.reproduction(recipe, data, list(self._supply.zero_shot(recipe, data).values()))
        self._train(tasks, launcher)
        return tasks

    def train(self, recipe: Recipe, until: int | None = None) -> Entry:
        launcher = self._begin(recipe, {recipe.name: None})
        data = self._supply.splits(recipe, recipe.name)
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
        tasks = graph.distillation(recipe, self._supply.splits(recipe, teacher.run.name), teacher.ref)
        if until is not None:
            tasks = [task.model_copy(update={"until": until}) for task in tasks if task.steps[0] < until]
        self._train(tasks, launcher)
        return self.registry.resolve(tasks[-1].run)

    def evaluate(
        self, entry: Entry, sources: list[Source], eos: bool, settings: Scoring, resources: Resources
    ) -> BoundResult:
        launcher, record = Launcher.choose(self._backend, resources, cpu_workers=1), entry.run.record
        data = record.validation_data.ref
        if sources:
            length = record.recipe.data.length
            data = self._supply.to_score(sources, entry.run.store, record.tokenizer, length, eos)
        elif Dataset.open(self.registry.root, data).fingerprint != record.validation_data.fingerprint:
            raise UserError(f"{data.url} is no longer the data that {record.name} held out; give --data")
        task = EvaluateTask(ref=entry.ref, data=data, settings=settings, resources=resources)
        self._launch([task], launcher)
        result = task.result(self.registry)
        assert result is not None
        return result

    def sample(self, entry: Entry, settings: Sampling, resources: Resources) -> SampleResult:
        prompt_tokens(settings.prompt, entry.run.tokenizer(), entry.run.record.recipe.data.length)
        task = SampleTask(ref=entry.ref, settings=settings, resources=resources)
        self._launch([task], Launcher.choose(self._backend, resources, cpu_workers=1))
        result = task.result(self.registry)
        assert result is not None
        return result

    def _begin(self, recipe: Recipe, rounds: dict[str, int | None]) -> Launcher:
        preflight.check_names(recipe, self.registry, rounds)
        return Launcher.choose(self._backend, recipe.resources)

    def _train(self, tasks: Sequence[Task], launcher: Launcher) -> None:
        preflight.check_and_register(tasks, self.registry)
        self._launch(tasks, launcher)

    def _launch(self, tasks: Sequence[Task], launcher: Launcher) -> None:
        remaining = [task for task in tasks if not task.is_done(self.registry)]
        if not remaining:
            log.info("Nothing to do: all of it is in %s already.", self.registry.root.url)
            return
        self.registry.root.check(writable=True)
        launcher.run(remaining, self.registry.root, self._report)


def _rounds(recipe: Recipe) -> dict[str, int | None]:
    return {name: number for number, name in enumerate(graph.round_names(recipe), 1)}
