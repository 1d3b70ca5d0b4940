"""What a command asks for, as JSON, so that another machine can run it."""

import abc
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, TypeAdapter

from duo_scale.config.recipe import OWN_JUDGE, Data, Recipe, Resources
from duo_scale.config.sweep import Asha, Sweep
from duo_scale.config.training import Distillation
from duo_scale.config.validation import validate
from duo_scale.data.splits import Splits
from duo_scale.errors import UserError
from duo_scale.pipeline import graph
from duo_scale.pipeline.artifacts import Artifacts, Placeholders
from duo_scale.pipeline.evaluation import (
    CompareRequest,
    EvaluateHfRequest,
    EvaluateRequest,
    ItemsRequest,
    JudgeRequest,
    SampleRequest,
)
from duo_scale.recipes.components import compares
from duo_scale.recipes.distillation import complete_distillation
from duo_scale.recipes.plugins import load_published
from duo_scale.registry.catalog import Entry, Registry, run_of
from duo_scale.registry.hf_model import is_hf_model
from duo_scale.registry.launches import Launch
from duo_scale.registry.sweeps import Trial, scoring_key
from duo_scale.storage.records import Part
from duo_scale.sweeps.early_stopping import rungs_of
from duo_scale.sweeps.shared_steps import followers_of
from duo_scale.sweeps.space import teacher_of, trials_of
from duo_scale.tasks.evaluation_specs import RealText
from duo_scale.tasks.specs import Task, TrainTask, TrialTask

log = logging.getLogger(__name__)


class _RecipeRequest(Part):
    """The base of the requests that train from a recipe."""

    recipe: Recipe

    @abc.abstractmethod
    def tasks(self, artifacts: Artifacts) -> Sequence[Task]: ...

    @functools.cached_property
    def runs(self) -> dict[str, TrainTask]:
        """The runs that it trains, by name. Their data is not yet known."""
        return runs_in(self.tasks(Placeholders()))

    def _run_names(self, data: Data | None = None) -> Iterator[str]:
        """Yields the names of its runs, or of those that read the same sources as `data`.

        It is lazy because `runs` is itself found by listing the tasks, with placeholders that never ask.
        """
        for name, task in self.runs.items():
            if data is None or task.recipe.data.train == data.train:
                yield name

    @property
    def subject(self) -> str:
        return self.recipe.name

    @property
    def resources(self) -> Resources:
        return self.recipe.resources

    @property
    def inputs(self) -> list[str]:
        """The paths and URLs that preparing reads."""
        data = self.recipe.data
        sources = [*data.train, *data.validation]
        for zero_shot in self.recipe.evaluate.zero_shot.values():
            sources += zero_shot or ()
        return [data.tokenizer, *(source.url for source in sources)]


class ReproduceRequest(_RecipeRequest):
    """Asks for all that a recipe describes: training, distillation, evaluation and baselines."""

    kind: Literal["reproduce"] = "reproduce"
    given: graph.Given | None = None

    @classmethod
    def of(cls, registry: Registry, recipe: Recipe, model: str | None, name: str | None) -> Self:
        if model is None:
            return cls(recipe=recipe)
        entry = registry.resolve(model)
        return cls(
            recipe=recipe, given=graph.Given(ref=entry.ref, recipe=_student_recipe(entry, recipe, name))
        )

    @property
    def subject(self) -> str:
        return (self.given or self).recipe.name

    @property
    def judge(self) -> str | None:
        """The judge's name, unless the recipe trains its own."""
        plan = self.recipe.evaluate
        return plan.judge if plan.sample_steps and plan.judge != OWN_JUDGE else None

    @property
    def inputs(self) -> list[str]:
        return super().inputs + ([self.judge] if self.judge and is_hf_model(self.judge) else [])

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        earlier_run = run_of(self.given.ref) if self.given else self.recipe.name
        data = artifacts.splits(self.recipe, earlier_run, self._run_names())
        zero_shot = artifacts.zero_shot(self.recipe, data, self._run_names())
        # A model that has learnt only to answer has no samples without a prompt.
        is_sampled = artifacts.has_text(data)
        judge = artifacts.judge_if_any(self.judge, self.recipe) if self.judge and is_sampled else None
        return graph.reproduction(
            self.recipe, data, zero_shot, judge, self.given, is_sampled, artifacts.text_in(data.validation)
        )


class TrainRequest(_RecipeRequest):
    """Asks for one run to be trained, to its end or up to step `until`."""

    kind: Literal["train"] = "train"
    until: PositiveInt | None = None

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        data = artifacts.splits(self.recipe, self.recipe.name, [self.recipe.name])
        return [TrainTask(run=self.recipe.name, recipe=self.recipe, data=data, until=self.until)]


class DistillRequest(_RecipeRequest):
    """Asks for the rounds of distillation that start from a teacher."""

    kind: Literal["distill"] = "distill"
    teacher: str  # RUN@STEP
    until: PositiveInt | None = None

    @classmethod
    def of(
        cls, registry: Registry, recipe: Recipe, teacher: str, name: str | None, until: int | None
    ) -> Self:
        entry = registry.resolve(teacher)
        wanted = {"recipe": _student_recipe(entry, recipe, name), "teacher": entry.ref, "until": until}
        return validate(cls, wanted, "distill")

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        data = artifacts.splits(self.recipe, run_of(self.teacher), self._run_names())
        tasks = graph.distillation(self.recipe, data, self.teacher)
        if self.until is None:
            return tasks
        return [task.model_copy(update={"until": self.until}) for task in tasks if task.steps[0] < self.until]


class SweepRequest(_RecipeRequest):
    """Asks for a sweep's trials, and for the teacher and the judge if it trains them."""

    kind: Literal["sweep"] = "sweep"

    @classmethod
    def of(cls, registry: Registry, recipe: Recipe) -> Self:
        if not (recipe.sweep and recipe.sweep.teacher):
            return cls(recipe=recipe)
        entry = registry.resolve(recipe.sweep.teacher)
        pinned = recipe.model_copy(update={"sweep": recipe.sweep.model_copy(update={"teacher": entry.ref})})
        return cls(recipe=_student_recipe(entry, pinned, recipe.name))

    @functools.cached_property
    def _unsearched(self) -> list[Trial]:
        """The trials as they are before a search has chosen any."""
        return trials_of(self.recipe)

    def trials(self, artifacts: Artifacts) -> list[Trial]:
        chosen = artifacts.chosen(self.subject) if self._unsearched[0].is_open else None
        return trials_of(self.recipe, chosen) if chosen else self._unsearched

    @property
    def sweep(self) -> Sweep:
        assert self._unsearched and self.recipe.sweep is not None
        return self.recipe.sweep

    @property
    def resources(self) -> Resources:
        """One trial's resources. Trials side by side use a cluster better than one wide trial does."""
        return self.recipe.resources.model_copy(update={"workers": self.recipe.resources.workers or 1})

    @property
    def concurrency(self) -> int | None:
        """The most trials at once. A search learns only from ended trials, so it defaults to four waves."""
        sweep = self.sweep
        return sweep.concurrency or (math.ceil((sweep.points or 1) / 4) if sweep.search == "optuna" else None)

    @functools.cached_property
    def rungs(self) -> list[int]:
        return rungs_of(self.sweep, self._unsearched)

    @property
    def needs_judge(self) -> bool:
        rank = self.sweep.ranking
        return compares(rank.metric) if rank.metric else rank.needs_samples

    @property
    def judge(self) -> str | None:
        """The judge's name, unless the sweep trains its own or needs none."""
        judge = self.recipe.evaluate.judge
        return judge if self.needs_judge and judge != OWN_JUDGE else None

    @property
    def inputs(self) -> list[str]:
        urls = [url for trial in self._unsearched for url in TrainRequest(recipe=trial.recipe).inputs]
        return urls + ([self.judge] if self.judge and is_hf_model(self.judge) else [])

    def tasks(self, artifacts: Artifacts) -> Sequence[Task]:
        recipe = self.recipe
        sweep = self.sweep
        trials = self.trials(artifacts)
        first_runs = self._first_runs()
        judge = artifacts.judge(self.judge) if self.judge else None

        recipes = [(trial.run, trial.recipe) for trial in trials] + [(run.name, run) for run in first_runs]
        splits: dict[Data, Splits] = {}
        for name, own in recipes:
            if own.data not in splits:
                earlier_run = run_of(sweep.teacher or name)
                splits[own.data] = artifacts.splits(own, earlier_run, self._run_names(own.data))
        training = [TrainTask(run=run.name, recipe=run, data=splits[run.data]) for run in first_runs]

        def real_text(data: Splits) -> RealText:
            if (text := artifacts.text_in(data.validation)) is None:
                raise UserError(
                    "samples cannot be compared with prompts and responses; set sweep.rank to bound"
                )
            return RealText(data=text, count=recipe.evaluate.samples, judge=judge or training[-1].final_ref)

        real = {data: real_text(splits[data]) for data in splits} if self.needs_judge else {}
        whole = [
            TrialTask(
                sweep=recipe.name,
                trial=trial,
                data=splits[trial.recipe.data],
                rungs=self.rungs,
                reduction=(sweep.asha or Asha()).reduction,
                worker_hours=sweep.budget.worker_hours,
                rank=sweep.ranking,
                scoring=scoring_key(recipe),
                real=real.get(trial.recipe.data),
            )
            for trial in trials
        ]
        return [*training, *self._shared_steps(whole), *whole]

    def _shared_steps(self, tasks: list[TrialTask]) -> list[TrialTask]:
        """Returns the tasks that train the steps which several trials have in common."""
        sweep = self.sweep
        if sweep.search == "optuna":
            return []
        trials = [task.trial for task in tasks]
        if sweep.budget.worker_hours:
            # Shared steps come first, so those of later seeds would use up the budget before any trial ended.
            trials = [trial for trial in trials if trial.recipe.seed == sweep.seeds[0]]
        followers = followers_of(trials)
        return [
            task.model_copy(update={"followers": followers[task.trial.run]})
            for task in tasks
            if task.trial.run in followers
        ]

    def _first_runs(self) -> list[Recipe]:
        """Returns the recipes of the teacher and the judge, where the sweep has to train them."""
        sweep = self.sweep
        plan = self.recipe.evaluate
        if sweep.ranking.needs_samples and not (sweep.ranking.sample_steps or plan.sample_steps):
            raise UserError(f"ranking by {sweep.ranking.title} needs sweep.rank.sample_steps")
        if self.needs_judge and plan.judge is None:
            raise UserError(f"ranking by {sweep.ranking.title} needs evaluate.judge; or set sweep.rank")
        recipes = []
        if sweep.distils and not sweep.teacher:
            recipes.append(teacher_of(self.recipe))
        if self.needs_judge and not self.judge:
            recipes.append(graph.judge_for(self.recipe))
        return recipes


def runs_in(tasks: Sequence[Task]) -> dict[str, TrainTask]:
    """Maps the name of each run that these tasks train to the task that trains it."""
    runs = {}
    for task in tasks:
        if isinstance(task, TrainTask):
            runs[task.run] = task
        elif isinstance(task, TrialTask) and not task.followers:
            runs.update({training.run: training for training in task.trainings})
    return runs


def _student_recipe(teacher: Entry, recipe: Recipe, name: str | None) -> Recipe:
    """Returns the recipe with the teacher's method and network, as a student is a copy of its teacher."""
    if name is None:
        # Neither students of an earlier checkpoint nor a rehearsal may take the real ones' names.
        name = teacher.run.name if teacher.finished else teacher.ref.replace("@", "-")
        if recipe.scale not in (None, teacher.run.record.recipe.scale):
            name += f"-{recipe.scale}"
    trained = teacher.run.record.recipe
    if recipe.data.length < trained.data.length:
        log.warning(
            "%s learnt rows of %d tokens, and is asked to teach rows of %d. To match it, set data.length.",
            teacher.ref,
            trained.data.length,
            recipe.data.length,
        )
    copied = trained.model_dump(include={"model", "objective"})
    subject = "the students' recipe"
    student = validate(Recipe, {**recipe.model_dump(), **copied, "name": name}, subject)
    if student.distill and (student.distill.kind or student.distill.also):
        # The distillers that it names were checked against the recipe's method, and not the teacher's.
        distill = complete_distillation(student, student.plugins, subject)
        student = student.model_copy(update={"distill": distill})
    return student


def main_and_further(tasks: Sequence[Task]) -> tuple[list[TrainTask], list[TrainTask]]:
    """Splits the tasks that train into the main ones, and the rounds of a model's further distillers."""
    first_distillers: dict[str, Distillation | None] = {}
    main = []
    further = []
    for task in tasks:
        if not isinstance(task, TrainTask):
            continue
        section = task.recipe.distill
        if task.round and first_distillers.setdefault(task.recipe.name, section) != section:
            further.append(task)
        else:
            main.append(task)
    return main, further


def trained_model(tasks: Sequence[Task], registry: Registry) -> Entry:
    """Returns the latest checkpoint of the last run that these tasks trained, `distill.also` aside."""
    main, _ = main_and_further(tasks)
    return registry.resolve(main[-1].run)


Request = (
    ReproduceRequest
    | TrainRequest
    | DistillRequest
    | SweepRequest
    | EvaluateRequest
    | CompareRequest
    | EvaluateHfRequest
    | SampleRequest
    | JudgeRequest
    | ItemsRequest
)


def request_of(launch: Launch) -> Request:
    """Reads the request back. Only a process that works for the launch may, as this loads its plug-ins."""
    load_published(launch.record.plugins, launch.root)
    adapter = TypeAdapter[Request](Annotated[Request, Field(discriminator="kind")])
    return adapter.validate_python(launch.record.request)
