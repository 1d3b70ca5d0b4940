"""Follows a run's links to its parent, its results and their judges, each checked by its hash.

A name proves nothing: a run can be deleted and trained anew, and a damaged checkpoint redone.
"""

import logging
from typing import ClassVar, TypeVar

from duo_scale.errors import DamagedError, UserError
from duo_scale.registry.caches import CacheRecord
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import WeightSet
from duo_scale.registry.results import QualityResult, Result
from duo_scale.registry.run import Run

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


class BrokenLinkError(UserError):
    """The checkpoint that a run started from is gone, or holds other weights now."""


class WeightsHash(CacheRecord):
    """A cached hash of a checkpoint's weights. It is named after their index, so it cannot go stale."""

    FORMAT: ClassVar[str] = "duo-scale/weights-hash"

    sha256: str


def entry_sha256(entry: Entry, which: WeightSet = "ema") -> str:
    """Returns the hash of a checkpoint's whole weights, and reads them only if it is not known yet."""
    if entry.finished and which == "ema":
        return entry.finished.weights_sha256
    name = f"hashes/{entry.checkpoint.index.sha256[:32]}-{which}.json"
    if known := WeightsHash.try_read(entry.run.store, name):
        return known.sha256
    # Only this needs torch.
    from duo_scale.registry.weights import digest_of, stream_weights

    found = WeightsHash(sha256=digest_of(stream_weights(entry, which)).sha256)
    found.try_write(entry.run.store, name)
    return found.sha256


def parent_of(registry: Registry, run: Run) -> Entry | None:
    """Returns the checkpoint that the run started from. Raises BrokenLinkError if it is gone or changed."""
    parent = run.record.parent
    if parent is None:
        return None
    entry = registry.find_entry(str(parent))
    if entry and entry_sha256(entry, parent.weights) == parent.weights_sha256:
        return entry
    fate = "has other weights now" if entry else "is gone"
    raise BrokenLinkError(
        f"{run.name} was {run.record.relation} from {parent} with the weights "
        f"{parent.weights_sha256[:12]}, and that checkpoint {fate}"
    )


def lineage(registry: Registry, entry: Entry) -> list[Entry]:
    """Returns the entry, its parent, that one's parent, and so on, for as long as the links hold."""
    entries = [entry]
    try:
        while parent := parent_of(registry, entries[-1].run):
            entries.append(parent)
    except BrokenLinkError as error:
        log.warning("The lineage ends early: %s.", error)
    return entries


def current_results(run: Run, kind: type[R]) -> list[R]:
    """Returns a run's results, except those of weights that a redone checkpoint has replaced."""
    entries = {checkpoint.step: Entry(run, checkpoint) for checkpoint in run.checkpoints}
    return [
        result
        for result in run.results(kind)
        if not _differs(entries.get(result.step), result.weights_sha256)
    ]


def judge_name(registry: Registry, result: QualityResult) -> str:
    """Names a result's judge, and marks it as earlier if that run has been trained anew since."""
    try:
        is_replaced = _differs(registry.find_entry(result.judge), result.judge_sha256)
    except DamagedError:
        is_replaced = False
    return f"an earlier {result.judge} (weights {result.judge_sha256[:12]})" if is_replaced else result.judge


def _differs(entry: Entry | None, sha256: str) -> bool:
    try:
        return entry is not None and entry_sha256(entry) != sha256
    except DamagedError:
        return False
