"""Correcting the likelihood bounds that were stored in format versions 1 and 2.

Both versions took a mixture's figures from too few of its rows, and did not count the pairs that were too
long. They are read with `weighs_sources` false. Version 1 also counted the mask tokens in the text, which it
did not score, and is read with `tokens_left_out` None.
"""

from contextlib import suppress

from duo_scale.data.shards import Dataset
from duo_scale.errors import DuoScaleError
from duo_scale.registry.hf_model import HfResult
from duo_scale.registry.links import current_results
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.registry.results import BoundResult
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store

_TOKENS_PER_READ = 2**22
# The masks that were counted, by the data's fingerprint, the number of rows and the mask's id. Every
# absorbing model of a root is scored on the same rows, and asked about more than once.
_MASK_COUNTS: dict[tuple[str, int, int], int] = {}


def corrected_bounds(run: Run, root: Store) -> list[BoundResult]:
    """Returns a run's usable bounds, as means over the tokens that were scored.

    One that could not be corrected, because its rows are gone, still has `tokens_left_out` None.
    """
    bounds = []
    for bound in current_results(run, BoundResult):
        if is_of_unweighted_mixture(bound):
            continue
        if bound.tokens_left_out is None:
            bound = _without_unscored_masks(bound, run.record, root)
        if not bound.weighs_sources:
            bound = _with_examples_left_out(bound, run.record, root)
            if _was_trained_on_mixture(run.record):
                # The unigram model was fitted to too few of the mixture's rows.
                bound = bound.model_copy(update={"unigram_nll": None})
        bounds.append(bound)
    return bounds


def is_of_unweighted_mixture(result: BoundResult | HfResult) -> bool:
    """Says whether a result scored a mixture only until its first source ran out, and so is of no use."""
    return bool(result.data.ref.mixture) and not result.weighs_sources


def is_miscounted(bound: BoundResult, record: RunRecord, data: Dataset) -> bool:
    """Says whether a stored bound has a figure that would differ if it were computed today."""
    if is_of_unweighted_mixture(bound):
        return True
    if not bound.weighs_sources and _was_trained_on_mixture(record):
        return True
    return _count_unscored_masks(bound, record, data) > 0


def _was_trained_on_mixture(record: RunRecord) -> bool:
    return record.train_data is not None and bool(record.train_data.ref.mixture)


def _unscored_token(record: RunRecord) -> int | None:
    """Returns the token that the run's bound leaves out, if a text can hold it."""
    tokenizer = record.tokenizer
    return tokenizer.mask if record.method.has_mask_token and tokenizer.mask < tokenizer.size else None


def _count_unscored_masks(bound: BoundResult, record: RunRecord, data: Dataset) -> int:
    """Returns how many of the tokens that the bound counts were not scored."""
    mask = _unscored_token(record)
    if bound.tokens_left_out is not None or mask is None:
        return 0
    rows = bound.tokens // data.length
    rows_per_read = max(1, _TOKENS_PER_READ // data.length)
    key = (data.fingerprint, rows, mask)
    if key not in _MASK_COUNTS:
        starts = range(0, rows, rows_per_read)
        batches = (data.read(start, min(start + rows_per_read, rows)) for start in starts)
        _MASK_COUNTS[key] = sum(int((batch == mask).sum()) for batch in batches)
    return _MASK_COUNTS[key]


def _with_examples_left_out(bound: BoundResult, record: RunRecord, root: Store) -> BoundResult:
    """Counts the examples that a bound left out, if its data is still there to count them."""
    # Rows of text are scored whole, so only a bound with fewer tokens can be of pairs.
    rows = min(bound.data.rows, bound.settings.rows or bound.data.rows)
    if bound.tokens == rows * record.recipe.data.length:
        return bound
    with suppress(DuoScaleError, OSError):
        data = Dataset.open(root, bound.data.ref)
        if data.fingerprint == bound.data.fingerprint:
            return bound.model_copy(update={"data": DataPin.of(bound.data.ref, data)})
    return bound


def _without_unscored_masks(bound: BoundResult, record: RunRecord, root: Store) -> BoundResult:
    """Takes the unscored mask tokens out of a bound's mean, if its data is still there to count them."""
    if _unscored_token(record) is None:
        bound = bound.model_copy(update={"tokens_left_out": 0})
    try:
        data = Dataset.open(root, bound.data.ref)
        if data.fingerprint != bound.data.fingerprint:
            return bound
        masks = _count_unscored_masks(bound, record, data)
    except (DuoScaleError, OSError):
        return bound
    scale = bound.tokens / (bound.tokens - masks)
    return bound.model_copy(
        update={
            "nll": bound.nll * scale,
            "stderr": bound.stderr * scale,
            "tokens": bound.tokens - masks,
            "tokens_left_out": masks,
            "unigram_nll": None if masks else bound.unigram_nll,
            "eos_between_documents": data.manifest.eos_between_documents,
        }
    )
