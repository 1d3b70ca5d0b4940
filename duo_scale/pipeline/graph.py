"""The tasks that a recipe stands for, in an order in which they can run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from duo_scale.config.choice import Choice
from duo_scale.config.recipe import OWN_JUDGE, Recipe, Sampling, Scoring
from duo_scale.data.shards import DataRef
from duo_scale.data.splits import Splits
from duo_scale.errors import UserError
from duo_scale.recipes.components import compares, suits, traits_of
from duo_scale.recipes.load import baseline_of, variations_of
from duo_scale.recipes.resolve import choose_sampler
from duo_scale.registry.results import HELD_OUT
from duo_scale.storage.records import Part
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    JudgeRealTask,
    JudgeTask,
    MetricTask,
    RealText,
    SampleTask,
)
from duo_scale.tasks.specs import TrainTask, rounds_of

Reproducing = TrainTask | EvaluateTask | SampleTask | JudgeTask | JudgeRealTask | MetricTask

# The paper also shows the autoregressive model with this nucleus.
_NUCLEUS = 0.9


class Given(Part):
    """A model that takes the place of the one that a recipe would train."""

    ref: str  # RUN@STEP
    # The recipe with that model's method and network, named for its students.
    recipe: Recipe


def judge_for(recipe: Recipe) -> Recipe:
    """Returns the recipe of the run that `builtin:ar` stands for."""
    baseline = baseline_of(recipe, "ar")
    if not (steps := recipe.evaluate.judge_steps):
        return baseline
    train = baseline.train.model_copy(update={"steps": steps})
    return baseline.model_copy(update={"name": baseline.name.removesuffix("ar") + "judge", "train": train})


def _own_judge(recipe: Recipe, given: Given | None) -> Recipe | None:
    """Returns the recipe of the judge that this reproduction trains, if it trains one."""
    if recipe.evaluate.judge != OWN_JUDGE or not recipe.evaluate.sample_steps:
        return None
    is_own_judge = traits_of(recipe).is_causal and not (given or recipe.evaluate.judge_steps)
    return recipe if is_own_judge else judge_for(recipe)


def _groups(recipe: Recipe, given: Given | None, judge: Recipe | None) -> list[list[Recipe]]:
    """Lists the main model with its own judge, then each baseline and variation. They end in turn."""
    main = given.recipe if given else recipe
    first = [main, judge] if judge and judge is not main else [main]
    # A judge with a length of its own cannot also serve as the autoregressive baseline.
    taken = [
        member.objective.kind
        for member in _to_train(first, given)
        if member is main or not member.evaluate.judge_steps
    ]
    others = [baseline_of(recipe, kind) for kind in dict.fromkeys(recipe.baselines) if kind not in taken]
    others += variations_of(recipe)
    return [first, *([other] for other in others)]


def _to_train(group: list[Recipe], given: Given | None) -> list[Recipe]:
    return [member for member in group if not (given and member is given.recipe)]


def distillation(recipe: Recipe, data: Splits, teacher: str) -> list[TrainTask]:
    """Returns the rounds of each of the recipe's distillers in turn."""
    return [
        task
        for alone in recipe.for_each_distiller
        for task in rounds_of(alone, data, teacher, traits_of(alone).distiller)
    ]


def reproduction(
    recipe: Recipe,
    data: Splits,
    zero_shot: dict[str, DataRef],
    judge: str | None,
    given: Given | None = None,
    is_sampled: bool = True,
    text: DataRef | None = None,
) -> list[Reproducing]:
    """Returns all the tasks of `reproduce`.

    `judge` is as in JudgeTask, unless the recipe trains its own. Samples are compared with `text`.
    """

    def ref_of(member: Recipe) -> str:
        return given.ref if given and member is given.recipe else f"{member.name}@{member.train.steps}"

    # A judge that is also a baseline keeps its stage, as jobs may be submitted before the data is known.
    is_baseline = "ar" in recipe.baselines and not recipe.evaluate.judge_steps
    own_judge = _own_judge(recipe, given) if is_sampled or is_baseline else None
    if own_judge:
        judge = ref_of(own_judge)
    real = RealText(data=text, count=recipe.evaluate.samples, judge=judge) if judge and text else None
    tasks: list[Reproducing] = []
    for number, group in enumerate(_groups(recipe, given, own_judge)):
        model = group[0]
        is_main = number == 0
        students = distillation(model, data, ref_of(model))
        samples: list[SampleTask] = []
        if is_sampled:
            samples += [task for member in group for task in _samples(member, ref_of(member))]
            samples += [task for student in students for task in _samples(model, student.final_ref)]

        own_tasks: list[Reproducing] = []
        for member in _to_train(group, given):
            own_tasks.append(TrainTask(run=member.name, recipe=member, data=data))
        own_tasks += students
        for member in group:
            own_tasks += _bounds(member, ref_of(member), data.validation, zero_shot)
        own_tasks += samples
        if judge:
            own_tasks += [JudgeTask(samples=task, judge=judge) for task in samples]
        own_tasks += measurements(samples, recipe.evaluate.metrics, real)
        if is_main and real and samples and recipe.evaluate.frontier:
            own_tasks.append(JudgeRealTask(ref=ref_of(model), real=real))
        baseline = None if is_main else model.name
        tasks += [task.model_copy(update={"baseline": baseline}) for task in own_tasks]
    names = Counter(task.run for task in tasks if isinstance(task, TrainTask))
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(f"two runs would both be called {min(twice)}; give the variation another name")
    return tasks


def measurements(
    samples: list[SampleTask], metrics: Sequence[Choice], real: RealText | None
) -> list[MetricTask]:
    """Returns a task for each metric on each set of samples.

    Without real text and a judge, the metrics that need them are left out.
    """
    return [
        MetricTask(samples=task, metric=metric, real=real if compares(metric) else None)
        for task in samples
        for metric in metrics
        if real or not compares(metric)
    ]


def _bounds(
    recipe: Recipe, ref: str, held_out: DataRef, zero_shot: dict[str, DataRef]
) -> Iterator[EvaluateTask]:
    """Yields the scoring of held-out rows by both protocols, and of sources and zero-shot sets by one."""
    paper = Scoring(protocol="paper", draws=recipe.evaluate.draws)
    strict = Scoring(protocol="strict", draws=recipe.evaluate.draws)
    scored: list[tuple[str | None, DataRef, Scoring]] = [
        (HELD_OUT, held_out, paper),
        (HELD_OUT, held_out, strict),
    ]
    scored += [(None, part.ref, paper) for part in held_out.mixture]
    scored += [(name, rows, paper) for name, rows in zero_shot.items()]
    for label, rows, settings in scored:
        yield EvaluateTask(ref=ref, data=rows, label=label, settings=settings, resources=recipe.resources)


def _samples(recipe: Recipe, ref: str) -> list[SampleTask]:
    """Returns a task for each of the recipe's sampling settings, with each sampler that suits it."""
    named = [choose_sampler(choice, recipe) for choice in recipe.evaluate.samplers if suits(choice, recipe)]
    tasks = []
    # None stands for the method's own sampler.
    for sampler in dict.fromkeys([None, *named]):
        for draw in _draws(recipe):
            settings = draw.model_copy(update={"sampler": sampler})
            tasks.append(SampleTask(ref=ref, settings=settings, resources=recipe.resources))
    return tasks


def _draws(recipe: Recipe) -> list[Sampling]:
    """Returns the distinct settings with which a recipe's models are sampled, its frontier's included."""
    plan = recipe.evaluate
    if not plan.sample_steps:
        return []
    if traits_of(recipe).is_causal:
        draws = [Sampling(steps=1, count=plan.samples, top_p=top_p) for top_p in (1, _NUCLEUS)]
        frontier_steps: Sequence[int] = [1]
    else:
        draws = [Sampling(steps=steps, count=plan.samples) for steps in plan.sample_steps]
        own_steps = plan.frontier.sample_steps if plan.frontier else None
        frontier_steps = own_steps or plan.sample_steps
    if plan.frontier:
        for steps in frontier_steps:
            for point in plan.frontier.points:
                draws.append(Sampling.model_validate({"steps": steps, "count": plan.samples, **point}))
    return list(dict.fromkeys(draws))
