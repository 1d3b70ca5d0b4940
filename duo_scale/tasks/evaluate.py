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
from duo_scale.registry.records import BoundResult, DataPin, RunRecord
from duo_scale.runtime.progress import Progress
from duo_scale.storage.store import Store
from duo_scale.tasks.conditioning import require_conditional
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import EvaluateTask
from duo_scale.tasks.networks import load_network, method_in
from duo_scale.version import code_version


def evaluate(task: EvaluateTask, context: Context) -> None:
    """For a mixture, this also stores each source's own bound, from which the whole is weighed."""
    root, world = context.registry.root, context.world
    entry, data = context.registry.resolve(task.ref), Dataset.open(root, task.data)
    record, protocol = entry.run.record, task.settings.protocol
    require_conditional(record.method, data)
    numerics = context.numerics(task.resources)
    network, sha256 = load_network(entry, world.device, numerics)
    name = f"evaluate {entry.ref} ({protocol})"
    method, rows_at_once = method_in(record), task.resources.rows_at_once(data.length)
    bound, settings = method.bound(protocol), without_repeats(task.settings, method)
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
        return {
            "unigram_nll": _unigram_nll(root, record, rows, rows.rows, bound.unscored),
            "bits_per_character": _bits_per_character(score, rows, rows.rows, method.is_causal, protocol),
            "data_entropy": counts.mean_entropy(rows, rows.rows),
        }

    def add(own: EvaluateTask, text: Dataset, score: Score, figures: dict[str, Any]) -> None:
        result = BoundResult(
            step=entry.checkpoint.step,
            weights_sha256=sha256,
            code_version=code_version(),
            precision=numerics.precision,
            settings=settings,
            label=own.label,
            data=DataPin.of(own.data, text),
            eos_between_documents=text.manifest.eos_between_documents,
            nll=score.nll,
            stderr=score.stderr,
            tokens=score.tokens,
            tokens_left_out=score.tokens_left_out,
            **figures,
        )
        entry.run.add_result(own.key(entry, text), result, lambda stored: own.is_right(stored, entry, text))

    def save() -> None:
        figures = [counted_figures(score, rows) for score, rows in zip(scores, scored, strict=True)]
        for number, source in enumerate(task.data.mixture):
            own = task.model_copy(update={"data": source.ref, "label": None})
            add(own, data.parts[number], scores[number], figures[number])
        columns = {key: [each[key] for each in figures] for key in figures[0]}
        means = {key: None if None in each else weighed(each, data.shares) for key, each in columns.items()}
        add(task, data, whole, means)

    world.on_leader(save)
    context.report(Progress(name, 1, 1, {"nll": f"{whole.nll:.4f} ± {whole.stderr:.4f}"}))


def _bits_per_character(
    score: Score, data: Dataset, rows: int, is_causal: bool, protocol: str
) -> float | None:
    if (found := counts.characters(data, rows, data.manifest.tokenizer)) is None:
        return None
    characters, framing = found
    # That protocol's mean leaves out the BOS of each row of text.
    tokens = score.tokens - framing // 2 * (is_causal and protocol == "paper")
    return score.nll * tokens / max(1, characters) / math.log(2)


def _unigram_nll(
    root: Store, record: RunRecord, data: Dataset, rows: int, unscored: int | None
) -> float | None:
    """None where the training data is gone: a model stays usable without it."""
    if record.train_data is None:
        return None
    try:
        train = Dataset.open(root, record.train_data.ref)
    except UserError:
        return None
    if train.fingerprint != record.train_data.fingerprint:
        return None
    return counts.unigram_nll(train, data, rows, record.tokenizer.size, unscored)
