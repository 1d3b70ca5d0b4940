"""Checking a run's identity: its name may be used again only for the same experiment."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from duo_scale.config.choice import shortened
from duo_scale.config.recipe import Recipe
from duo_scale.config.secrets import is_reference
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.errors import UserError
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.storage.store import Store


def _settings(recipe: Recipe, round_number: int | None) -> dict[str, Any]:
    """Returns the settings that decide a run.

    Resources and cadence are left out. So are the data's names, as its fingerprints stand for them.
    """
    shared: dict[str, Any] = {"seed": True, "model": True, "data": {"length"}}
    if round_number is None:
        own = dict.fromkeys(("start_from", "init_from", "objective", "train"), True)
        return recipe.as_chosen.model_dump(mode="json", include=shared | own)
    included = {**shared, "objective": {"kind", "plugin"}, "distill": True}
    return recipe.as_chosen.model_dump(mode="json", include=included, exclude={"distill": {"rounds", "also"}})


def _inputs(record: RunRecord) -> dict[str, Any]:
    """Returns short hashes of what a run reads, under the names that a message gives them."""
    parent = record.parent
    return {
        "tokenizer": record.tokenizer.fingerprint[:12],
        "training data": _short_fingerprint(record.train_data),
        "validation data": _short_fingerprint(record.validation_data),
        "teacher": str(parent) if parent else None,
        "the parent's weights": parent.weights_sha256[:12] if parent else None,
    }


def _short_fingerprint(data: DataPin | None) -> str | None:
    return data.fingerprint[:12] if data else None


def require_same_settings(existing: RunRecord, recipe: Recipe, round_number: int | None) -> None:
    """Refuses a recipe that differs from a stored run's. This part of the check needs no data."""
    if existing.imported:
        raise UserError(f"run {existing.name} holds an imported model; choose another --name")
    if existing.round != round_number:
        _require_equal(existing, {"distillation round": existing.round}, {"distillation round": round_number})
    stored = _settings(existing.recipe, existing.round)
    wanted = _settings(recipe, round_number)
    _require_equal(existing, stored, wanted, _advice_on_settings(existing, recipe, round_number))


def _advice_on_settings(existing: RunRecord, recipe: Recipe, round_number: int | None) -> str:
    """Returns advice for a recipe that has an edited plug-in or more steps, or else an empty string."""
    if replaced := [ref for ref in existing.recipe.weight_plugins if ref not in recipe.weight_plugins]:
        edited = {ref.partition("@")[0] for ref in replaced}
        kept = [ref for ref in recipe.plugins if ref.partition("@")[0] not in edited]
        setting = shlex.quote(f"plugins={json.dumps([*replaced, *kept])}")
        return f"To go on with the code that it has run so far, add --set {setting}"
    if round_number is None and recipe.train.steps > existing.last_step:
        last = f"{existing.name}@{existing.last_step}"
        return f"To train longer, let it finish, and then add --name NEW --set start_from={last}"
    return ""


def require_same_run(existing: RunRecord, wanted: RunRecord, root: Store) -> None:
    """Refuses a run whose settings, data or parent differ from those of the stored run of its name."""
    require_same_settings(existing, wanted.recipe, wanted.round)
    _require_equal(
        existing, _inputs(existing), _inputs(wanted), _advice_on_stored_rows(existing, wanted, root)
    )


def require_same_inputs(
    existing: RunRecord, teacher: str | None, train: DataPin, validation: DataPin, root: Store
) -> None:
    """Refuses other data or another teacher. It compares no weights, as the teacher may not exist yet."""
    wanted = existing.model_copy(update={"train_data": train, "validation_data": validation})
    new = {**_inputs(wanted), "teacher": teacher}
    _require_equal(existing, _inputs(existing), new, _advice_on_stored_rows(existing, wanted, root))


def _advice_on_stored_rows(existing: RunRecord, wanted: RunRecord, root: Store) -> str:
    """Returns advice on going on with the run's stored rows, as an edit of the text may be past undoing."""
    pins = {"train": existing.train_data, "validation": existing.validation_data}
    old = pins.values()
    new = (wanted.train_data, wanted.validation_data)
    is_same = list(map(_short_fingerprint, old)) == list(map(_short_fingerprint, new))
    # Flags cannot say how the rows of a mixture's prepared part were divided.
    is_divided = any(part.ref.rows for pin in old if pin for part in pin.ref.mixture)
    if is_same or is_divided or not all(pin and Dataset.find(root, pin.ref) for pin in old):
        return ""
    flags = []
    for side, pin in pins.items():
        # Rows that were held out of the training data are held out of it again.
        if pin and not (pin.ref.rows and side == "validation"):
            setting = f"data.{side}={json.dumps(_as_sources(pin.ref, root))}"
            flags.append(f"--set {shlex.quote(setting)}")
    return f"To go on with the rows that it has learnt from so far, add {' '.join(flags)}"


def _as_sources(ref: DataRef, root: Store) -> str | list[dict[str, Any]]:
    """Returns a prepared data set as a recipe would name it."""
    parts = [{"url": _as_sources(part.ref, root), "weight": part.weight} for part in ref.mixture]
    return parts or Dataset.open(root, ref).store.url


def _require_equal(existing: RunRecord, old: dict[str, Any], new: dict[str, Any], advice: str = "") -> None:
    """Raises UserError if the two differ, naming each difference."""
    changes = list(_changes(old, new, ""))
    if not changes:
        return
    message = (
        f"run {existing.name} already exists with a different recipe: {'; '.join(changes)}. "
        "Undo the change to go on with that run, or start a new one with --name"
    )
    if existing.round:
        message += ", or with `duo-scale distill --name` to keep the teacher"
    if advice:
        message += f". {advice}"
    raise UserError(message)


def _changes(old: Any, new: Any, path: str) -> Iterator[str]:
    """Yields a phrase for each setting that differs between two trees."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif path.endswith(".plugin") and old and new:
        # A file that is only renamed is the same code.
        if old.partition("@")[2] != new.partition("@")[2]:
            yield f"{path} was {shortened(old)} and is now {shortened(new)}"
    elif old != new and not (is_reference(old) and is_reference(new)):
        yield f"{path} was {old} and is now {new}"
