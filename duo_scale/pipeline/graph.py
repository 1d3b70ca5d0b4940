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
from duo_scale.registry.records import HELD_OUT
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
    """The run that `builtin:ar` stands for."""
    baseline = baseline_of(recipe, "ar")
    if not (steps := recipe.evaluate.judge_steps):
        return baseline
    train = baseline.train.model_copy(update={"steps": steps})
    return baseline.model_copy(update={"name": baseline.name.removesuffix("ar") + "judge", "train": train})


def _own_judge(recipe: Recipe, given: Given | None) -> Recipe | None:
    if recipe.evaluate.judge != OWN_JUDGE or not recipe.evaluate.sample_steps:
        return None
    is_own_judge = traits_of(recipe).is_causal and not (given or recipe.evaluate.judge_steps)
    return recipe if is_own_judge else judge_for(recipe)


def _groups(recipe: Recipe, given: Given | None, judge: Recipe | None) -> list[list[Recipe]]:
    """Lists the main model with its own judge, then each baseline and variation. They end in turn."""
    main = given.recipe if given else recipe
    first = [main, judge] if judge and judge is not main else [main]
    taken = [
        each.objective.kind
        for each in _to_train(first, given)
        if each is main or not each.evaluate.judge_steps
    ]
    others = [baseline_of(recipe, kind) for kind in dict.fromkeys(recipe.baselines) if kind not in taken]
    others += variations_of(recipe)
    return [first, *([each] for each in others)]


def _to_train(group: list[Recipe], given: Given | None) -> list[Recipe]:
    return [each for each in group if not (given and each is given.recipe)]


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
    """`judge` is as in JudgeTask, unless the recipe trains its own. Samples are compared with `text`."""

    def base_of(member: Recipe) -> str:
        return given.ref if given and member is given.recipe else f"{member.name}@{member.train.steps}"

    # A judge that is also a baseline keeps its stage, as jobs may be submitted before the data is known.
    is_baseline = "ar" in recipe.baselines and not recipe.evaluate.judge_steps
    if own := _own_judge(recipe, given) if is_sampled or is_baseline else None:
        judge = base_of(own)
    real = RealText(data=text, count=recipe.evaluate.samples, judge=judge) if judge and text else None
    tasks: list[Reproducing] = []
    for number, group in enumerate(_groups(recipe, given, own)):
        students = distillation(group[0], data, base_of(group[0]))
        sampled = [(each, base_of(each)) for each in group] + [
            (group[0], task.final_ref) for task in students
        ]
        samples = [task for member, ref in sampled for task in _samples(member, ref) if is_sampled]
        own_tasks: list[Reproducing] = [
            *(TrainTask(run=each.name, recipe=each, data=data) for each in _to_train(group, given)),
            *students,
            *(task for each in group for task in _bounds(each, base_of(each), data.validation, zero_shot)),
            *samples,
            *(JudgeTask(samples=task, judge=judge) for task in samples if judge),
            *measurements(samples, recipe.evaluate.metrics, real),
        ]
        if real and samples and recipe.evaluate.frontier and not number:
            own_tasks.append(JudgeRealTask(ref=base_of(group[0]), real=real))
        tasks += [
            task.model_copy(update={"baseline": group[0].name if number else None}) for task in own_tasks
        ]
    names = Counter(task.run for task in tasks if isinstance(task, TrainTask))
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(f"two runs would both be called {min(twice)}; give the variation another name")
    return tasks


def measurements(
    samples: list[SampleTask], metrics: Sequence[Choice], real: RealText | None
) -> list[MetricTask]:
    """Without real text and a judge, the metrics that need them are left out."""
    return [
        MetricTask(samples=task, metric=metric, real=real if compares(metric) else None)
        for task in samples
        for metric in metrics
        if real or not compares(metric)
    ]


def _bounds(
    recipe: Recipe, ref: str, held_out: DataRef, zero_shot: dict[str, DataRef]
) -> Iterator[EvaluateTask]:
    paper, strict = (
        Scoring(protocol=protocol, draws=recipe.evaluate.draws) for protocol in ("paper", "strict")
    )
    scored: list[tuple[str | None, DataRef, Scoring]] = [
        (HELD_OUT, held_out, each) for each in (paper, strict)
    ]
    scored += [(None, part.ref, paper) for part in held_out.mixture]
    for label, rows, settings in [*scored, *((name, rows, paper) for name, rows in zero_shot.items())]:
        yield EvaluateTask(ref=ref, data=rows, label=label, settings=settings, resources=recipe.resources)


def _samples(recipe: Recipe, ref: str) -> list[SampleTask]:
    plan = recipe.evaluate
    draws = [Sampling(steps=steps, count=plan.samples) for steps in plan.sample_steps]
    if is_causal := draws and traits_of(recipe).is_causal:
        draws = [Sampling(steps=1, count=plan.samples, top_p=top_p) for top_p in (1, _NUCLEUS)]
    if draws and plan.frontier:
        for steps in (1,) if is_causal else plan.frontier.sample_steps or plan.sample_steps:
            draws += [
                Sampling.model_validate({"steps": steps, "count": plan.samples, **each})
                for each in plan.frontier.points
            ]
    samplers = dict.fromkeys(
        [None, *(choose_sampler(each, recipe) for each in plan.samplers if suits(each, recipe))]
    )
    return [
        SampleTask(ref=ref, settings=each.model_copy(update={"sampler": sampler}), resources=recipe.resources)
        for sampler in samplers
        for each in dict.fromkeys(draws)
    ]
