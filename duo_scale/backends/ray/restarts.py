"""Starting again after lost workers, an outage of the store or a change of nodes."""

import contextlib
import logging
from collections.abc import Sequence

from duo_scale.errors import (
    DuoScaleError,
    RayUnavailableError,
    StoppedError,
    StoreOutageError,
    WorkerLostError,
)
from duo_scale.registry.catalog import Registry
from duo_scale.registry.summary import progress_mark
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)


class PlacementLostError(WorkerLostError):
    """The resources that were found had gone when Ray Train asked for them."""


class MovingError(WorkerLostError):
    """The workers saved and stopped, in order to go on with other nodes."""


class Restarts:
    """Counts only the restarts since the runs last advanced, so that a run of weeks cannot use them up."""

    def __init__(self, retries: int, root: Store, runs: Sequence[str]) -> None:
        self._retries = retries
        self._registry = Registry(root)
        self._runs = runs
        self._mark = ""
        self._count = 0

    def allow(self, error: DuoScaleError, is_stopping: bool) -> None:
        """Raises unless another start is wanted, and worth it, after a lost worker or an outage."""
        is_saved = isinstance(error, MovingError)
        if is_stopping:
            raise StoppedError("stopped" if is_saved else f"stopped without saving, as {error}") from None
        if is_saved:
            log.info("Saved, in order to go on %s.", error)
        if is_saved or isinstance(error, PlacementLostError):
            return
        # A store that is still away shows no progress.
        with contextlib.suppress(StoreOutageError):
            if (mark := progress_mark(self._registry, self._runs)) != self._mark:
                self._mark = mark
                self._count = 0
        self._count += 1
        if self._count > self._retries:
            raise RayUnavailableError(
                f"Ray has used up its {self._retries} retries (site.ray.retries) without a new checkpoint; "
                f"the last failure: {error}"
            ) from None
        log.warning(
            "Restarting from the last checkpoint (retry %d of %d): %s", self._count, self._retries, error
        )
