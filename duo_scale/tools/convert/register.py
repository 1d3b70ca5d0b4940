"""Entering an imported model in the registry, as a run that finished at step 0."""

import logging
from dataclasses import dataclass

from duo_scale.config.recipe import Recipe
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.pipeline.free_names import give_up, is_free
from duo_scale.recipes.components import traits_of
from duo_scale.recipes.plugins import publish
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import Imported, RunRecord, WeightSet
from duo_scale.registry.retention import damage_in_checkpoint
from duo_scale.registry.run import Run
from duo_scale.registry.weights import finish_untrained
from duo_scale.storage.records import now
from duo_scale.tools.convert.layout import Weights
from duo_scale.version import code_version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportedModel:
    """A model that has been checked in full, and is ready to be stored."""

    recipe: Recipe
    tokenizer: Tokenizer
    origin: Imported
    weights: dict[WeightSet, Weights]
    weights_sha256: str
    trained_on_pairs: bool
    pair_share: float | None = None
    token_counts: tuple[int, ...] = ()


def require_free_or_imported(run: Run | None, registry: Registry) -> None:
    if run and not run.record.imported and not is_free(run, registry):
        raise UserError(f"run {run.name} already exists and was trained here; choose another --name")


def register_import(registry: Registry, model: ImportedModel) -> Entry:
    """Stores the model. A repeat changes nothing, unless the last attempt was cut short or is damaged."""
    earlier = registry.find(model.recipe.name)
    if earlier and not earlier.record.imported and is_free(earlier, registry):
        give_up(earlier, registry)
    run = registry.find(model.recipe.name) or _create(registry, model)
    require_free_or_imported(run, registry)
    _require_same(run, model)
    if run.finished and not any(damage_in_checkpoint(Entry(run, run.checkpoints[-1]))):
        log.info("Run %s already holds this model.", run.name)
        return Entry(run, run.checkpoints[-1])
    return finish_untrained(run, model.weights)


def _create(registry: Registry, model: ImportedModel) -> Run:
    registry.root.check(writable=True)
    publish(model.recipe.plugins, registry.root)
    name = model.recipe.name
    record = RunRecord(
        name=name,
        created=now(),
        code_version=code_version(),
        recipe=model.recipe,
        method=traits_of(model.recipe),
        tokenizer=registry.save_tokenizer(name, model.tokenizer),
        train_data=None,
        validation_data=None,
        first_step=0,
        last_step=0,
        imported=model.origin,
        trained_on_pairs=model.trained_on_pairs,
        pair_share=model.pair_share,
        token_counts=model.token_counts,
    )
    return registry.create(record)


def _require_same(run: Run, model: ImportedModel) -> None:
    """Refuses a run of that name which holds another model."""
    record = run.record
    old = record.recipe
    new = model.recipe
    assert record.imported is not None
    # The same weights may come in another file, but until a run has finished only its file is known.
    if run.finished:
        has_same_weights = run.finished.weights_sha256 == model.weights_sha256
    else:
        has_same_weights = record.imported.sha256 == model.origin.sha256
    same = {
        "other weights": has_same_weights,
        "another method": old.objective == new.objective,
        "another network": old.model == new.model,
        "another length": old.data.length == new.data.length,
        "another tokenizer": record.tokenizer.fingerprint == model.tokenizer.fingerprint,
    }
    if changes := [change for change, is_same in same.items() if not is_same]:
        raise UserError(
            f"run {run.name} was imported from {record.imported.source} with {' and '.join(changes)}; "
            "choose another --name"
        )
