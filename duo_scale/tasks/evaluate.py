"""Scoring a checkpoint on a prepared data set."""

import math
from typing import Any

from duo_scale.data.shards import Dataset
from duo_scale.errors import NonFiniteError, UserError
from duo_scale.evaluation import counts
from duo_scale.evaluation.bound import (
    Score,
    estimate_bound,
    require_text_scored,
    weighed,
    weighted_score,
    without_repeats,
)
from duo_scale.evaluation.contrast import weighted_terms
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.registry.results import BoundResult
from duo_scale.runtime.progress import Progress
from duo_scale.storage.store import Store
from duo_scale.tasks.conditioning import require_conditional
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import EvaluateTask
from duo_scale.tasks.networks import load_network, method_in
from duo_scale.version import code_version


def evaluate(task: EvaluateTask, context: Context) -> None:
    """Estimates and stores a checkpoint's bound.

    For a mixture it also stores each source's own bound, of which the whole is the weighted mean.
    """
    root = context.registry.root
    world = context.world
    entry = context.registry.resolve(task.ref)
    data = Dataset.open(root, task.data)
    record = entry.run.record
    protocol = task.settings.protocol
    require_conditional(record.method, data)
    numerics = context.numerics(task.resources)
    network, sha256 = load_network(entry, world.device, numerics)
    name = f"evaluate {entry.ref} ({protocol})"
    method = method_in(record)
    bound = method.bound(protocol)
    settings = without_repeats(task.settings, method)
    rows_at_once = task.resources.rows_at_once(data.length)
    scored = [part.sample(settings.rows) for part in data.parts]
    scores = [
        estimate_bound(network, bound, rows, settings, rows_at_once, world, context.advancing(name))
        for rows in scored
    ]
    whole = weighted_score(scores, data.shares, method.is_causal)
    if not math.isfinite(whole.nll + whole.stderr):
        raise NonFiniteError(f"the bound of {entry.ref} is not finite; try an earlier checkpoint")
    for score, rows in zip(scores, scored, strict=True):
        require_text_scored(score, 2 * rows.rows)

    def counted_figures(score: Score, rows: Dataset) -> dict[str, Any]:
        """Returns the fields of a result that come from counting the tokens of its text."""
        return {
            "unigram_nll": _unigram_nll(root, record, rows, bound.unscored),
            "bits_per_character": _bits_per_character(score, rows, method.is_causal, protocol),
            "data_entropy": counts.mean_entropy(rows, rows.rows),
        }

    def store(part: EvaluateTask, text: Dataset, score: Score, figures: dict[str, Any]) -> None:
        result = BoundResult(
            step=entry.checkpoint.step,
            weights_sha256=sha256,
            code_version=code_version(),
            precision=numerics.precision,
            settings=settings,
            label=part.label,
            data=DataPin.of(part.data, text),
            eos_between_documents=text.manifest.eos_between_documents,
            nll=score.nll,
            stderr=score.stderr,
            tokens=score.tokens,
            tokens_left_out=score.tokens_left_out,
            **figures,
        )
        key = part.key(entry, text)
        entry.run.add_result(key, result, lambda stored: part.is_right(stored, entry, text))

    def store_all() -> None:
        figures = [counted_figures(score, rows) for score, rows in zip(scores, scored, strict=True)]
        for number, source in enumerate(task.data.mixture):
            part = task.model_copy(update={"data": source.ref, "label": None})
            own = figures[number] | {"error_terms": scores[number].error_terms}
            store(part, data.parts[number], scores[number], own)
        means = {}
        for key in figures[0]:
            values = [of_source[key] for of_source in figures]
            means[key] = None if None in values else weighed(values, data.shares)
        terms = weighted_terms([score.error_terms for score in scores], list(map(float, data.shares)))
        store(task, data, whole, means | {"error_terms": terms})

    world.on_leader(store_all)
    context.report(Progress(name, 1, 1, {"nll": f"{whole.nll:.4f} ± {whole.stderr:.4f}"}))


def _bits_per_character(score: Score, data: Dataset, is_causal: bool, protocol: str) -> float | None:
    """Returns the bound in bits a character, or None if the text's characters cannot be counted."""
    counted = counts.characters(data, data.rows, data.manifest.tokenizer)
    if counted is None:
        return None
    characters, framing_tokens = counted
    tokens = score.tokens
    if is_causal and protocol == "paper":
        # That protocol's mean leaves out the BOS of each row of text, and half of the framing tokens are BOS.
        tokens -= framing_tokens // 2
    return score.nll * tokens / max(1, characters) / math.log(2)


def _unigram_nll(root: Store, record: RunRecord, data: Dataset, unscored: int | None) -> float | None:
    """Returns the loss on `data` of the training text's token frequencies, or None if that text is gone."""
    if record.train_data is None:
        return None
    try:
        train = Dataset.open(root, record.train_data.ref)
    except UserError:
        return None
    if train.fingerprint != record.train_data.fingerprint:
        return None
    return counts.unigram_nll(train, data, data.rows, record.tokenizer.size, unscored)
