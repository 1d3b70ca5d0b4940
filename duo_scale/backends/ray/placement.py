"""Waiting for resources on a Ray cluster.

They are asked for with placement groups. An autoscaler sees those, and unlike `request_resources` they die
with their driver, so a killed run leaves no GPUs rented.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import ray

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.ray import autoscaler
from duo_scale.config.site import RaySite
from duo_scale.errors import RayRefusedError, RayUnavailableError, StoppedError

log = logging.getLogger(__name__)

# How long a cluster that has room takes to place a group.
_ANSWER_SECONDS = 3
_SECONDS_BETWEEN_POLLS = 2
# Several of an autoscaler's rounds, which take five seconds each.
_SECONDS_TO_DECLINE = 20


def _is_placed(group: Any) -> bool:
    return ray.util.placement_group_table(group)["state"] == "CREATED"


def _release(groups: list[Any]) -> None:
    """Removes the placement groups: the unplaced ones first, or they would take over the others' room."""
    for group in sorted(groups, key=_is_placed):
        ray.util.remove_placement_group(group)


class Placement:
    """Finds resources for one group of workers, or for up to `groups_wanted` side by side."""

    def __init__(self, spec: WorkerSpec, site: RaySite, groups_wanted: int = 1) -> None:
        self._spec = spec
        self._site = site
        self._groups_wanted = groups_wanted
        # One group grows by a worker at a time, and a sweep by a trial.
        self._step = 1 if groups_wanted == 1 else spec.workers
        self._taken = 0
        self._spares: list[Any] = []
        self._last_poll = 0.0
        self._spare_since = math.inf
        self.can_grow = False

    def _request(self, workers: int, times: int) -> list[Any]:
        """Creates `times` placement groups, each for this many workers."""
        return [ray.util.placement_group([{self._spec.unit: 1}] * workers) for _ in range(times)]

    def take(self, should_stop: Callable[[], bool], may_refuse: bool = False) -> int:
        """Waits until the fewest workers fit, and returns how many do.

        With `may_refuse` it does not wait for an idle cluster whose autoscaler declines to grow.
        """
        needed = self._spec.needed
        wanted = self._spec.workers * self._groups_wanted
        # All the nodes are asked for at once, in equal groups, of which any one will do.
        groups = self._request(needed, wanted // needed)
        try:
            self._wait_for_one(groups, should_stop, may_refuse)
            held = list(filter(_is_placed, groups))
            _release([group for group in groups if group not in held])
            spares = self._request(self._step, (wanted - needed * len(held)) // self._step)
            groups = held + spares
            deadline = time.monotonic() + _ANSWER_SECONDS
            while not all(map(_is_placed, spares)) and time.monotonic() < deadline:
                time.sleep(0.2)
            self._taken = needed * len(held) + self._step * sum(map(_is_placed, spares))
        finally:
            _release(groups)
        return self._taken

    def _wait_for_one(self, groups: list[Any], should_stop: Callable[[], bool], may_refuse: bool) -> None:
        """Waits until one of the groups is placed. Raises if it is refused, stopped or out of time."""
        spec = self._spec
        minutes = self._site.wait_minutes
        has_logged = False
        started = time.monotonic()
        not_declined_at = started
        while not any(map(_is_placed, groups)):
            waited = time.monotonic() - started
            time.sleep(1 if has_logged else 0.1)
            if waited < _ANSWER_SECONDS:
                continue
            total, free = self._units(groups)
            size = f"The cluster has {total:g} {spec.unit}s, and {free:g} are free"
            if not has_logged:
                has_logged = True
                limit = f" up to {minutes:g} min" if math.isfinite(minutes) else ""
                log.info("Waiting%s for %s. %s.", limit, spec, size)
            if should_stop():
                raise StoppedError("stopped")
            is_idle_and_too_small = free == total and total < spec.needed
            if not (may_refuse and is_idle_and_too_small and autoscaler.is_declining(groups)):
                not_declined_at = time.monotonic()
            elif time.monotonic() - not_declined_at > _SECONDS_TO_DECLINE:
                raise RayRefusedError(
                    f"{spec} cannot fit: the Ray cluster has {total:g} {spec.unit}s, and no autoscaler will "
                    "add enough. Allow it more nodes, or lower --workers or resources.min_workers"
                )
            if waited > 60 * minutes:
                raise RayUnavailableError(
                    f"Ray had no room for {spec} within {minutes:g} min (site.ray.wait_minutes). {size}"
                )

    def _units(self, groups: list[Any]) -> tuple[float, float]:
        """Counts all units, and those that nobody else holds. A group that lost a node keeps the rest."""
        unit = self._spec.unit
        totals = ray.cluster_resources()
        ours = sum(totals.get(f"{unit}_group_{group.id.hex()}", 0) for group in groups)
        return totals.get(unit, 0), ray.available_resources().get(unit, 0) + ours

    def look_for_more(self, groups_wanted: int = 1) -> bool:
        """Says whether the work could grow. Nodes arrive one by one, so spare resources must last a while."""
        if time.monotonic() - self._last_poll > _SECONDS_BETWEEN_POLLS and not self.can_grow:
            self._last_poll = time.monotonic()
            wanted = self._spec.workers * min(groups_wanted, self._groups_wanted)
            missing = (wanted - self._taken) // self._step
            self._spares = self._spares or self._request(self._step, missing)
            has_room = any(map(_is_placed, self._spares))
            self._spare_since = min(self._spare_since, self._last_poll) if has_room else math.inf
            self.can_grow = self._last_poll - self._spare_since >= 60 * self._site.grow_after_minutes
        return self.can_grow

    def stop_looking(self) -> None:
        """Gives the spares up between two trials, when they would take what the next one needs."""
        _release(self._spares)
        self._spares = []
