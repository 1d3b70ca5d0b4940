"""Runs and lineages as plain data, for the command line and the report."""

from collections.abc import Sequence
from typing import Any

from duo_scale.data.shards import locate_data
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import RESULT_KINDS
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.student_samples import SAMPLE_KEYS
from duo_scale.registry.warnings import warnings_about
from duo_scale.storage.store import Store

# The rest of an imported run's recipe says nothing about it.
_IMPORTED: dict[str, Any] = {"name": True, "objective": True, "model": True, "data": {"tokenizer", "length"}}


def summarize_run(run: Run) -> dict[str, Any]:
    """Returns a run's row in `registry list` and `status`."""
    record = run.record
    best = run.best
    history = run.history
    entries = run.journal.entries
    validated = next((row for row in reversed(history) if VALIDATION_METRIC in row), {})
    return {
        "run": run.name,
        "state": _state_of(run),
        "step": run.step,
        "last_step": record.last_step,
        "loss": history[-1]["loss"] if history else None,
        "validation_nll": validated.get(VALIDATION_METRIC),
        "best_step": best.step if best else None,
        "checkpoints": [checkpoint.step for checkpoint in run.checkpoints],
        "parent": str(record.parent) if record.parent else None,
        "warnings": list(warnings_about(run)),
        "updated": entries[max(entries)].time if entries else record.created,
        **{key: validated.get(key) for key in SAMPLE_KEYS},
    }


def _state_of(run: Run) -> str:
    if run.finished:
        return "finished"
    return "unfinished" if run.launches else "not started"


def _describe_data(pin: DataPin, root: Store) -> dict[str, Any]:
    parts = [
        {"name": part.name, "weight": part.weight, "url": locate_data(root, part.ref).url}
        for part in pin.ref.mixture
    ]
    url = locate_data(root, pin.ref).url
    return {**pin.model_dump(exclude={"ref"}), "url": url, "amount": pin.amount, "mixture": parts}


def describe_entry(entry: Entry, root: Store) -> dict[str, Any]:
    """Returns all that is known of where a checkpoint came from."""
    run = entry.run
    record = run.record
    finished = entry.finished
    held_out = None
    if record.validation_data:
        held_out = _describe_data(record.validation_data, root) | {"sources": record.held_out_sources}
    parent_weights = (
        record.parent.model_dump(include={"weights", "weights_sha256"}) if record.parent else None
    )

    return {
        "ref": entry.ref,
        "step": entry.checkpoint.step,
        "method": record.recipe.objective.kind,
        "plugins": record.recipe.weight_plugins,
        "round": record.round,
        "imported": record.imported.model_dump() if record.imported else None,
        "created": record.created,
        "weights_sha256": finished.weights_sha256 if finished else None,
        "safetensors": run.store.url_of(finished.weights.name) if finished and finished.weights else None,
        "parameters": finished.parameters if finished else None,
        "metrics": entry.checkpoint.metrics,
        "parent": str(record.parent) if record.parent else None,
        "relation": record.relation if record.parent else None,
        "parent_weights": parent_weights,
        "code_version": record.code_version,
        "launches": [launch.model_dump(exclude={"kind", "nonce"}) for launch in run.launches],
        "tokenizer": {
            **record.tokenizer.model_dump(exclude={"file"}),
            "url": run.store.url_of(record.tokenizer.file.name),
        },
        "train_data": _describe_data(record.train_data, root) if record.train_data else None,
        "validation_data": held_out,
        "recipe": record.recipe.model_dump(mode="json", include=_IMPORTED if record.imported else None),
    }


def progress_mark(registry: Registry, names: Sequence[str]) -> str:
    """Returns a string that changes whenever these runs gain a checkpoint or a result."""
    runs = [run for name in names if (run := registry.find(name))]
    results = sum(len(run.result_keys(kind)) for run in runs for kind in RESULT_KINDS)
    steps = sum(run.step - run.record.first_step for run in runs)
    finished = [run for run in runs if run.finished]
    return f"{steps + len(finished)}+{results}"
