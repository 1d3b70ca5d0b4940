"""Correcting the bounds that were stored in older formats.

One without `tokens_left_out` counted mask tokens that it did not score. One without `weighs_sources` did not
count the pairs that were too long, and took a mixture's figures from too few of its rows.
"""

from contextlib import suppress

from duo_scale.data.shards import Dataset
from duo_scale.errors import DuoScaleError
from duo_scale.registry.links import current_results
from duo_scale.registry.records import BoundResult, DataPin, RunRecord
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store

_PIECE_TOKENS = 2**22
# Every absorbing model of a root is scored on the same rows, and asked about more than once.
_COUNTED: dict[tuple[str, int, int], int] = {}


def _unscored(record: RunRecord) -> int | None:
    """Returns the token that the run's bound leaves out, if a text can hold it."""
    ids = record.tokenizer
    return ids.mask if record.method.has_mask_token and ids.mask < ids.size else None


def miscounted(result: BoundResult, record: RunRecord, data: Dataset) -> int:
    """Returns how many of the tokens that the result counts were not scored."""
    if result.tokens_left_out is not None or (mask := _unscored(record)) is None:
        return 0
    rows = result.tokens // data.length
    size = max(1, _PIECE_TOKENS // data.length)
    key = (data.fingerprint, rows, mask)
    if key not in _COUNTED:
        pieces = (data.read(start, min(start + size, rows)) for start in range(0, rows, size))
        _COUNTED[key] = sum(int((piece == mask).sum()) for piece in pieces)
    return _COUNTED[key]


def bounds_of(run: Run, root: Store) -> list[BoundResult]:
    """Returns a run's bounds as means over scored tokens. An uncorrected one has `tokens_left_out` None."""
    results = [
        _recounted(result, run.record, root) if result.tokens_left_out is None else result
        for result in current_results(run, BoundResult)
        if result.weighs_sources or not result.data.ref.mixture
    ]
    return [result if result.weighs_sources else _updated(result, run.record, root) for result in results]


def _updated(result: BoundResult, record: RunRecord, root: Store) -> BoundResult:
    """Counts the examples that a result left out, and drops a unigram figure that a mixture misled."""
    if record.train_data and record.train_data.ref.mixture:
        result = result.model_copy(update={"unigram_nll": None})
    # Rows of text are scored whole, so only a result with fewer tokens can be of pairs.
    rows = min(result.data.rows, result.settings.rows or result.data.rows)
    if result.tokens == rows * record.recipe.data.length:
        return result
    with suppress(DuoScaleError, OSError):
        data = Dataset.open(root, result.data.ref)
        if data.fingerprint == result.data.fingerprint:
            return result.model_copy(update={"data": DataPin.of(result.data.ref, data)})
    return result


def _recounted(result: BoundResult, record: RunRecord, root: Store) -> BoundResult:
    """Takes the unscored mask tokens out of a result's mean, if its data is still there to count them."""
    unchecked = result.model_copy(update={"tokens_left_out": 0} if _unscored(record) is None else {})
    try:
        data = Dataset.open(root, result.data.ref)
        if data.fingerprint != result.data.fingerprint:
            return unchecked
        masks = miscounted(result, record, data)
    except (DuoScaleError, OSError):
        return unchecked
    scale = result.tokens / (result.tokens - masks)
    return result.model_copy(
        update={
            "nll": result.nll * scale,
            "stderr": result.stderr * scale,
            "tokens": result.tokens - masks,
            "tokens_left_out": masks,
            "unigram_nll": None if masks else result.unigram_nll,
            "eos_between_documents": data.manifest.eos_between_documents,
        }
    )
