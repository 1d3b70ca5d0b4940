"""What can be refused before any worker starts."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from duo_scale.backends.choice import BACKENDS
from duo_scale.backends.watching import status_of
from duo_scale.config.choice import Choice
from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import Dataset, require_same_tokenizer
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.errors import UserError
from duo_scale.pipeline.artifacts import Artifacts, Placeholders, judging_run
from duo_scale.pipeline.evaluation import (
    CompareRequest,
    EvaluateHfRequest,
    EvaluationRequest,
    ItemsRequest,
    JudgeRequest,
    SampleRequest,
)
from duo_scale.pipeline.free_names import is_free
from duo_scale.pipeline.metric_samples import require_enough_real_text, require_enough_samples
from duo_scale.pipeline.requests import DistillRequest, ReproduceRequest, Request, SweepRequest, runs_in
from duo_scale.recipes.components import distiller_of, method_of, suits, traits_of
from duo_scale.registry.catalog import Entry, Registry, run_of
from duo_scale.registry.deletions import require_unmarked
from duo_scale.registry.hf_model import is_hf_model
from duo_scale.registry.identity import require_same_inputs, require_same_settings
from duo_scale.registry.launch_summaries import LaunchSummary, launch_summaries
from duo_scale.registry.launches import Launch
from duo_scale.registry.links import BrokenLinkError, parent_of
from duo_scale.registry.records import DataPin
from duo_scale.registry.run import Run
from duo_scale.registry.sweeps import SweepFolder, SweepRecord
from duo_scale.sampling.base import Vocabulary
from duo_scale.tasks.conditioning import conditioning_rows, require_conditional
from duo_scale.tasks.evaluation_specs import EvaluateTask
from duo_scale.tasks.items import require_scorable
from duo_scale.tasks.pretrained import copy_into_root, has_copy, pretrained_in
from duo_scale.tasks.register import register, require_same_network
from duo_scale.tasks.specs import Task, TrainTask, TrialTask, whole_trials
from duo_scale.training.weights_and_biases import require_tracker

log = logging.getLogger(__name__)


def check_request(request: Request, registry: Registry) -> None:
    """Refuses what needs no data to be refused, before hours of preparing."""
    require_enough_samples(request)
    if isinstance(request, SampleRequest | JudgeRequest):
        run = registry.get(request.subject)
        for settings in request.draws if isinstance(request, JudgeRequest) else [request.settings]:
            conditioning_rows(settings, run)
        if isinstance(request, JudgeRequest) and is_hf_model(request.judge):
            _require_text(run)
    elif isinstance(request, ItemsRequest):
        require_scorable(registry.get(request.subject).record)
    elif isinstance(request, SweepRequest):
        _check_sweep(request, registry)
    elif not isinstance(request, EvaluationRequest):
        if request.recipe.sweep:
            raise UserError("this recipe is a sweep; run `duo-scale sweep`, or pass --set sweep=null")
        if isinstance(request, DistillRequest):
            _check_distillable(request.recipe)
        if isinstance(request, ReproduceRequest):
            _require_samplers_used(request)
        _require_same_runs(request.runs, request, registry)
    for task in request.runs.values():
        require_tracker(task.recipe)
        if task.recipe.init_from and task.parent and not task.round:
            require_same_network(task.recipe, registry.resolve(task.parent))
    if judge_ref := _judge_ref(request):
        judge = judging_run(judge_ref, registry)
        if not isinstance(request, JudgeRequest):
            _require_lasting(judge)
    if isinstance(request, ReproduceRequest) and request.given:
        given = registry.resolve(request.given.ref)
        _require_lasting(given)
        if request.judge and is_hf_model(request.judge):
            _require_text(given.run)


def _judge_ref(request: Request) -> str | None:
    """Returns the request's judge if that is a run that it names, and not a Hugging Face model."""
    if not isinstance(request, ReproduceRequest | SweepRequest | JudgeRequest):
        return None
    return request.judge if request.judge and not is_hf_model(request.judge) else None


def _recipes_of(request: Request) -> list[Recipe]:
    if isinstance(request, EvaluationRequest):
        return []
    return [request.recipe, *(task.recipe for task in request.runs.values())]


def _models_loaded(request: Request) -> list[str]:
    """Lists the checkpoints whose networks the request builds from their own runs' records."""
    refs = [_judge_ref(request), *(recipe.parent for recipe in _recipes_of(request))]
    if isinstance(request, CompareRequest):
        refs += request.refs
    elif isinstance(request, EvaluationRequest) and not isinstance(request, EvaluateHfRequest):
        refs.append(request.ref)
    if isinstance(request, ReproduceRequest) and request.given:
        refs.append(request.given.ref)
    return [ref for ref in refs if ref]


def runs_read(request: Request) -> list[str]:
    """Lists the runs that the request needs and does not train."""
    refs = [*_models_loaded(request), *(task.parent for task in request.runs.values())]
    for recipe in _recipes_of(request):
        if recipe.data.tokenizer.startswith(RUN_TOKENIZER_PREFIX):
            refs.append(recipe.data.tokenizer.removeprefix(RUN_TOKENIZER_PREFIX))
    if isinstance(request, EvaluateHfRequest):
        refs.append(request.rows_of)
    return sorted({run_of(ref) for ref in refs if ref} - request.runs.keys())


def plugins_needed(request: Request, registry: Registry) -> list[str]:
    """Lists the plug-ins that the request names, and those of the runs whose networks it loads.

    It does not load them.
    """
    recipes = _recipes_of(request)
    choices: list[Choice | None] = []
    if not isinstance(request, EvaluationRequest):
        own = request.recipe
        choices += [*own.evaluate.samplers, *own.evaluate.metrics, *own.cadence.callbacks]
    if isinstance(request, SampleRequest):
        choices.append(request.settings.sampler)
    if isinstance(request, JudgeRequest):
        choices += [*request.metrics, *(settings.sampler for settings in request.draws)]
    for ref in _models_loaded(request):
        if run := registry.find(run_of(ref)):
            choices += [run.record.recipe.objective, run.record.recipe.model]
    needed = {plugin for recipe in recipes for plugin in (*recipe.plugins, *recipe.weight_plugins)}
    needed |= {choice.plugin for choice in choices if choice and choice.plugin}
    return sorted(needed)


def _require_same_runs(runs: dict[str, TrainTask], request: Request, registry: Registry) -> None:
    """Refuses to go on with a stored run whose settings differ, or whose parent is gone."""
    if new := [name for name in runs if registry.find(name) is None]:
        require_unmarked(registry.root, new)
    for name, task in runs.items():
        existing = registry.find(name)
        if existing is None:
            registry.require_no_remains(name)
            continue
        try:
            require_same_settings(existing.record, task.recipe, task.round)
            _require_parent(existing, request, registry)
        except UserError:
            if not is_free(existing, registry):
                raise


def _require_parent(run: Run, request: Request, registry: Registry) -> None:
    """Refuses a run whose parent is gone. One trained anew would not be what the run learnt from."""
    try:
        parent_of(registry, run)
    except BrokenLinkError as error:
        stale = [run.name]
        for name in request.runs:
            if (other := registry.find(name)) and other.record.parent and other.record.parent.run in stale:
                stale.append(name)
        raise UserError(
            f"{error}. Restore it, or choose another --name, or delete what was made from it: "
            f"duo-scale registry delete {' '.join(stale)}"
        ) from None


def _require_samplers_used(request: ReproduceRequest) -> None:
    recipes = [task.recipe for task in request.runs.values()]
    if request.given:
        recipes.append(request.given.recipe)
    for sampler in request.recipe.evaluate.samplers:
        if not any(suits(sampler, recipe) for recipe in recipes):
            raise UserError(
                f"the sampler {sampler.kind} suits no method of this recipe; take it out of evaluate.samplers"
            )


def _require_text(run: Run) -> None:
    if run.tokenizer().takes_only_ids:
        raise UserError(
            f"{run.name} has no tokenizer, so its samples are ids, which a judge of text cannot read. "
            "Import the model again with --tokenizer"
        )


def _require_lasting(entry: Entry) -> None:
    """Refuses a checkpoint that may be pruned."""
    if not (entry.finished or entry.checkpoint.milestone):
        raise UserError(
            f"{entry.ref} may be pruned before it is needed; name a finished run, or a milestone as RUN@STEP"
        )


def _check_distillable(recipe: Recipe) -> None:
    method = traits_of(recipe)
    if method.distiller is None and not (recipe.distill and recipe.distill.also):
        raise UserError(
            f"{method.title} cannot be distilled: DCD needs Duo or UDLM, SDTT needs MDLM, and moment "
            "matching any of the three. A plug-in's distiller is chosen with distill.kind"
        )
    if recipe.distill is None:
        raise UserError(
            "the recipe has no distill section; add one, or pass --set 'distill={}' for the paper's"
        )


def _check_sweep(request: SweepRequest, registry: Registry) -> None:
    artifacts = Artifacts(registry)
    trials = request.trials(artifacts)
    tasks = request.tasks(Placeholders(chosen=artifacts.chosen(request.subject)))
    _require_same_runs(runs_in(tasks), request, registry)
    if len({(trial.recipe.data.tokenizer, trial.recipe.data.length) for trial in trials}) > 1:
        _refuse_incomparable(
            request, registry, "have different tokenizers or row lengths", "Give each a sweep of its own"
        )
    for trial in trials:
        existing = registry.find(trial.run)
        if existing is None:
            continue
        rows = existing.record.recipe.cadence.validation_rows
        if rows != trial.recipe.cadence.validation_rows:
            raise UserError(
                f"trial {trial.run} was scored on {rows} rows, and the others must be too; set "
                "cadence.validation_rows back, or give the sweep another --name"
            )
    if stuck := [trial.setting for trial in trials if trial.curriculum_steps >= trial.recipe.train.steps]:
        log.warning("%s never leaves its curriculum, and will be ranked at τ = 0 all the same.", stuck[0])


def _refuse_incomparable(request: SweepRequest, registry: Registry, cause: str, advice: str) -> None:
    """Refuses a sweep whose scores would not compare, unless it has begun and ASHA is off."""
    record = SweepFolder(registry.root, request.subject).find_record()
    stored = {trial.recipe.data for trial in record.trials} if record else set()
    wanted = {task.recipe.data for task in request.runs.values()}
    if len(stored) > 1 and wanted <= stored:
        if request.sweep.asha is None:
            return
        advice = "To finish them with no ranking, set sweep.asha to null"
    raise UserError(f"the sweep's settings {cause}, so their scores would not compare. {advice}")


def _require_same_held_out(request: SweepRequest, trials: list[TrialTask], registry: Registry) -> None:
    held_out = [Dataset.open(registry.root, ref) for ref in {task.data.validation for task in trials}]
    if len({(data.fingerprint, data.manifest.tokenizer.fingerprint) for data in held_out}) > 1:
        advice = "Give them all one data.validation, and a tokenizer that is not learnt from each one's text"
        _refuse_incomparable(request, registry, "would be scored on different held-out tokens", advice)


def scheduled_launch(request: Request, registry: Registry, backends: list[str]) -> Launch | None:
    """Finds a scheduler's launch of this very request, and refuses any other that has one of its runs."""
    runs = request.runs
    if not runs:
        return None

    def shares_a_run(summary: LaunchSummary) -> bool:
        return BACKENDS[summary.backend].is_scheduler and any(name in runs for name in summary.runs)

    for id, summary in launch_summaries(registry.root, shares_a_run).items():
        launch = None if summary.ending else Launch.find(registry.root, id)
        if launch and not status_of(launch).is_over:
            record = launch.record
            shared = [name for name in record.runs if name in runs]
            if record.backend in backends and _is_same(record.request, request):
                log.info("This has been submitted already.")
                return launch
            raise UserError(
                f"launch {launch.id} ({record.title}, on {record.backend}) still has run "
                f"{shared[0]}; to change how it runs, first save and stop it with "
                f"`duo-scale cancel {shared[0]}`"
            )
    return None


def _is_same(stored: dict[str, Any], request: Request) -> bool:
    """Compares a stored request with this one. It is parsed first, as it may lack newer settings."""
    try:
        return type(request).model_validate(stored).model_dump() == request.model_dump()
    except (ValueError, UserError):
        return False


def _copy_pretrained(tasks: Sequence[Task], registry: Registry) -> None:
    """Copies the pretrained networks that unfinished runs start from into the root."""
    left = [task for task in runs_in(tasks).values() if not (task.round or task.is_done(registry))]
    distinct = {(task.recipe.model, task.data.train): task for task in left}
    for task in distinct.values():
        network = pretrained_in(task.recipe)
        if network and not (registry.find(task.run) and has_copy(network, registry.root)):
            copy_into_root(network, task.recipe, Dataset.open(registry.root, task.data.train), registry.root)


def check_and_register(request: Request, tasks: Sequence[Task], registry: Registry) -> None:
    """Refuses what only the prepared data can show to be wrong, and registers the sweep or the first run."""
    require_enough_real_text(tasks, registry)
    _copy_pretrained(tasks, registry)
    if isinstance(request, SweepRequest):
        _register_sweep(request, tasks, registry)
    if isinstance(request, ReproduceRequest) and request.given:
        scored = next(task for task in tasks if isinstance(task, EvaluateTask))
        tokenizer = registry.resolve(request.given.ref).run.record.tokenizer
        require_same_tokenizer(Dataset.open(registry.root, scored.data), tokenizer, request.given.ref)
    runs = [task for task in tasks if isinstance(task, TrainTask)]
    if not runs:
        return
    splits = runs[0].data
    train, validation = (Dataset.open(registry.root, ref) for ref in (splits.train, splits.validation))
    for task in runs:
        _check_window(task, train.manifest.tokenizer.size)
        require_conditional(traits_of(task.recipe), train)
        if existing := registry.find(task.run):
            pins = DataPin.of(splits.train, train), DataPin.of(splits.validation, validation)
            require_same_inputs(existing.record, task.parent, *pins, registry.root)
    # The first run is the only one whose teacher, if it has one, is sure to exist. Registering it pins that
    # teacher, and shows whether the name is taken by a run on other data.
    register(runs[0], registry)


def has_outdated_verdicts(tasks: Sequence[Task], registry: Registry) -> bool:
    """Says whether the tasks are those of a sweep that has been edited since ASHA gave its verdicts."""
    trial_tasks = whole_trials(tasks)
    if not trial_tasks:
        return False
    trials = [task.trial for task in trial_tasks]
    return bool(trial_tasks[0].early_stopping(registry).outdated_rungs(trials))


def _register_sweep(request: SweepRequest, tasks: Sequence[Task], registry: Registry) -> None:
    """Checks a sweep's trials, revises what was decided before it was edited, and stores its record."""
    trial_tasks = whole_trials(tasks)
    _require_same_held_out(request, trial_tasks, registry)
    # Registering a trial pins its teacher, but one that is yet to be chosen cannot be registered.
    teacher = request.sweep.teacher
    if teacher and request.sweep.search == "optuna":
        _require_lasting(registry.resolve(teacher))
        teacher = None
    _check_trials(list(runs_in(tasks).values()), teacher, registry)

    first = trial_tasks[0]
    folder = first.folder(registry)
    trials = [task.trial for task in trial_tasks]
    first.early_stopping(registry).revise(trials)
    # A point with no run may have been chosen from scores that are gone.
    for setting in {trial.setting for trial in trials if trial.is_open} & folder.points().keys():
        folder.forget_point(setting)
    judge = first.real.judge if first.real else None
    folder.define(SweepRecord(recipe=request.recipe, trials=trials, rungs=request.rungs, judge=judge))


def _check_trials(trials: list[TrainTask], teacher: str | None, registry: Registry) -> None:
    first_round = next((task for task in trials if task.round), None)
    vocabulary = functools.cache(lambda ref: Dataset.open(registry.root, ref).manifest.tokenizer.size)
    for task in trials:
        try:
            _check_window(task, vocabulary(task.data.train))
        except UserError as error:
            raise UserError(f"the sweep's trial {task.run} is impossible: {error}") from None
        # A trial that never starts leaves no run behind, so only those that exist are held to their data.
        # The first pins a given teacher, which might otherwise be pruned.
        if registry.find(task.run) or (teacher and task is first_round):
            register(task, registry)


def _check_window(task: TrainTask, vocabulary: int) -> None:
    """Refuses a curriculum or a distiller whose settings do not suit a vocabulary of this size."""
    if task.round:
        distiller_of(task.recipe, method_of(task.recipe, Vocabulary(vocabulary)), task.round).check()
    elif curriculum := task.recipe.curriculum:
        GaussianWindow(curriculum.window, vocabulary)
