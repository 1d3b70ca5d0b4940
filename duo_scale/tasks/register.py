"""Entering a run in the registry, or making sure that the run of that name is this one."""

from duo_scale.data.shards import Dataset, require_same_tokenizer
from duo_scale.registry.catalog import Registry
from duo_scale.registry.identity import require_same_run
from duo_scale.registry.records import DataPin, Parent, RunRecord, WeightSet
from duo_scale.registry.run import Run
from duo_scale.storage.records import now
from duo_scale.tasks.networks import entry_sha256
from duo_scale.tasks.specs import TrainTask
from duo_scale.version import code_version


def register(task: TrainTask, registry: Registry) -> Run:
    train = Dataset.open(registry.root, task.data.train)
    validation = Dataset.open(registry.root, task.data.validation)
    parent = _pin_teacher(task, registry, train)
    existing = registry.find(task.run)
    tokenizer = train.manifest.tokenizer
    if existing is None:
        # Named by its content, so a racing creator with another tokenizer cannot overwrite it.
        name = f"tokenizer-{tokenizer.file.sha256[:12]}.json"
        tokenizer = train.tokenizer().save(registry.store_of(task.run), name)
    wanted = RunRecord(
        name=task.run,
        created=now(),
        code_version=code_version(),
        recipe=task.recipe,
        tokenizer=tokenizer,
        train_data=DataPin.of(task.data.train, train),
        validation_data=DataPin.of(task.data.validation, validation),
        first_step=task.steps[0],
        last_step=task.steps[1],
        round=task.round,
        parent=parent,
    )
    run = existing or registry.create(wanted)
    require_same_run(run.record, wanted)
    return run


def _pin_teacher(task: TrainTask, registry: Registry, data: Dataset) -> Parent | None:
    if task.teacher is None or task.recipe.distill is None:
        return None
    entry = registry.resolve(task.teacher)
    require_same_tokenizer(data, entry.run.record.tokenizer, f"the teacher {entry.ref}")
    # The first teacher is the model as it is evaluated. A frozen one is then replaced by the student itself.
    which: WeightSet = "model" if task.round != 1 and task.recipe.distill.teacher == "frozen" else "ema"
    sha256 = entry_sha256(entry, which)
    return Parent(run=entry.run.name, step=entry.checkpoint.step, weights=which, weights_sha256=sha256)
