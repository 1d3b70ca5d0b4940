"""Enters a run in the registry, or makes sure that the run of that name is this one."""

import logging

from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import Dataset, require_same_tokenizer
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.errors import DamagedError, DivergedError, UserError
from duo_scale.evaluation.counts import token_counts
from duo_scale.methods.base import Method
from duo_scale.recipes.components import class_of, method_of, traits_of
from duo_scale.registry.blow_ups import blow_up
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.identity import require_same_run
from duo_scale.registry.links import entry_sha256
from duo_scale.registry.records import DataPin, Dropped, Parent, RunRecord, WeightSet
from duo_scale.registry.retention import damage_in_checkpoint
from duo_scale.registry.run import Run
from duo_scale.storage.records import now
from duo_scale.tasks.advice import lower_rate_advice
from duo_scale.tasks.conditioning import require_conditional
from duo_scale.tasks.networks import parameter_shapes
from duo_scale.tasks.specs import TrainTask
from duo_scale.version import code_version

log = logging.getLogger(__name__)


def register(task: TrainTask, registry: Registry) -> Run:
    """Returns the task's run, which it creates if need be. Refuses another run of the same name."""
    train = Dataset.open(registry.root, task.data.train)
    validation = Dataset.open(registry.root, task.data.validation)
    for data in (train, validation):
        require_conditional(traits_of(task.recipe), data)
    existing = registry.find(task.run)
    parent = _pin_parent(task, registry, train, is_new=existing is None)
    tokenizer = train.manifest.tokenizer
    counts: tuple[int, ...] = ()
    if existing is None:
        tokenizer = registry.save_tokenizer(task.run, train.tokenizer())
        if class_of(Method, task.recipe.objective).needs_counts:
            counts = tuple(map(int, token_counts(train, tokenizer.size)))
    wanted = RunRecord(
        name=task.run,
        created=now(),
        code_version=code_version(),
        recipe=task.recipe,
        method=traits_of(task.recipe),
        tokenizer=tokenizer,
        train_data=DataPin.of(task.data.train, train),
        validation_data=DataPin.of(task.data.validation, validation),
        first_step=task.steps[0],
        last_step=task.steps[1],
        round=task.round,
        parent=parent,
        trained_on_pairs=train.has_pairs,
        pair_share=train.pair_share if 0 < train.pair_share < 1 else None,
        token_counts=counts,
        packing_version=task.data.packing_version,
    )
    run = existing or registry.create(wanted)
    require_same_run(run.record, wanted, registry.root)
    if existing is None and not task.round and (passed := _already_over(task)):
        log.warning(
            "start_from goes on at step %d, so %s will have no effect. To start anew from those weights, use "
            "init_from.",
            task.steps[0],
            " and ".join(passed),
        )
    return run


def _already_over(task: TrainTask) -> list[str]:
    """Names the warm-up and the curriculum, if they end before the run's first step."""
    ends = {"train.warmup": task.recipe.train.warmup}
    if task.recipe.curriculum:
        ends["objective.curriculum"] = task.recipe.curriculum.steps
    return [f"{key} ({end} steps)" for key, end in ends.items() if end and end <= task.steps[0]]


def _pin_parent(task: TrainTask, registry: Registry, data: Dataset, is_new: bool) -> Parent | None:
    """Checks that the run can start from its parent, and returns the parent with its weights' hash."""
    if task.parent is None:
        return None
    entry = registry.resolve(task.parent)
    distill = task.recipe.distill
    tokenizer = entry.run.record.tokenizer
    advice = f"Set data.tokenizer to {RUN_TOKENIZER_PREFIX}{entry.run.name}"
    # A fine-tuned model learns the layout of its new data. A teacher has to know it already.
    is_fine_tuned = task.round is None and not task.recipe.start_from
    require_same_tokenizer(data, tokenizer, entry.ref, advice, may_change_template=is_fine_tuned)
    if task.round is None:
        require_same_network(task.recipe, entry)
        if task.recipe.start_from:
            _require_continuable(task, entry)
    elif task.round == 1 and is_new:
        _require_fit_to_teach(entry, task.recipe, registry)
    elif task.round > 1 and is_new:
        _reopen_if_damaged(entry)
    # The first teacher is the model as it is evaluated. A frozen one is then replaced by the student itself.
    replaced = distill is not None and distill.teacher_mode == "frozen" and (task.round or 0) > 1
    which: WeightSet = "model" if replaced else "ema"
    sha256 = entry_sha256(entry, which)
    return Parent(run=entry.run.name, step=entry.checkpoint.step, weights=which, weights_sha256=sha256)


def _require_fit_to_teach(teacher: Entry, recipe: Recipe, registry: Registry) -> None:
    """Later rounds need no such check, as a student that has diverged does not finish."""
    record = teacher.run.record
    if recipe.cadence.patience and (fault := blow_up(teacher.run, teacher.checkpoint.step)):
        raise DivergedError(f"{fault}. It is not distilled. {lower_rate_advice(record, registry)}")
    if recipe.data.length > record.recipe.data.length:
        raise UserError(
            f"{teacher.ref} learnt rows of {record.recipe.data.length} tokens, and cannot teach rows of "
            f"{recipe.data.length}; add --set data.length={record.recipe.data.length}"
        )


def require_same_network(recipe: Recipe, parent: Entry) -> None:
    """Refuses to start from a run whose network has other settings or other shapes."""
    record = parent.run.record
    key = "start_from" if recipe.start_from else "init_from"
    ours = recipe.model.as_chosen.model_dump(exclude={"dropout", "plugin"})
    theirs = record.recipe.model.as_chosen.model_dump(exclude={"dropout", "plugin"})
    if ours != theirs:
        raise UserError(f"{key} needs the same network, but {parent.ref} has {theirs} and the recipe {ours}")
    our_shapes = parameter_shapes(method_of(recipe, record.tokenizer))
    their_shapes = parameter_shapes(method_of(record.recipe, record.tokenizer))
    if our_shapes != their_shapes:
        raise UserError(
            f"{key} needs the same network, which {recipe.objective} and {record.recipe.objective} "
            "do not share"
        )


def _require_continuable(task: TrainTask, entry: Entry) -> None:
    record = entry.run.record
    settings = record.recipe.distill if record.round and record.recipe.distill else record.recipe.train
    optimizer = settings.optimizer
    if optimizer.kind != task.recipe.train.optimizer.kind:
        raise UserError(
            f"start_from takes over the optimizer's state, and {entry.ref} was trained with {optimizer.kind}"
        )
    if task.recipe.train.steps <= entry.checkpoint.step:
        raise UserError(
            f"train.steps counts from the very start, so it must be above the step of {entry.ref}"
        )


def _reopen_if_damaged(entry: Entry) -> None:
    """Drops a round's last checkpoint if it is damaged, and raises DamagedError.

    The next round takes over all of its state, which can be redone only until it is pinned.
    """
    if fault := next(damage_in_checkpoint(entry), None):
        entry.run.journal.append(Dropped(folder=entry.checkpoint.folder, reason="damaged"))
        raise DamagedError(f"{fault}. Run the command again to redo the end of that round")
