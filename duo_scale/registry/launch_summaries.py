"""A cached summary of a root's launches, so that those that have ended cost no request."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from duo_scale.registry.caches import CacheRecord
from duo_scale.registry.launches import Launch
from duo_scale.storage.records import Part
from duo_scale.storage.store import Store


class LaunchSummary(Part):
    """A launch's summary. It cannot go stale: an id is used once, and its record and ending never change."""

    title: str
    backend: str
    runs: list[str]
    # The state of its ending, once that has been seen.
    ending: str | None

    @property
    def subject(self) -> str:
        return self.title.partition(" ")[2]


class LaunchSummaries(CacheRecord):
    """The cache of all launches' summaries, by id."""

    FORMAT: ClassVar[str] = "duo-scale/launch-outlines"
    NAME: ClassVar[str] = "launches.json"

    launches: dict[str, LaunchSummary]


def launch_summaries(
    root: Store, is_wanted: Callable[[LaunchSummary], bool] = lambda _: True
) -> dict[str, LaunchSummary]:
    """Returns the summaries of the wanted launches by id, newest first."""
    stored = LaunchSummaries.try_read(root, LaunchSummaries.NAME)
    cached = stored.launches if stored else {}
    ids = Launch.ids(root)

    def current(id: str) -> LaunchSummary | None:
        summary = cached.get(id)
        if summary and (summary.ending or not is_wanted(summary)):
            return summary
        if (launch := Launch.find(root, id)) is None:
            return None
        record = launch.record
        ending = launch.ending()
        state = ending.state if ending else None
        return LaunchSummary(title=record.title, backend=record.backend, runs=record.runs, ending=state)

    with ThreadPoolExecutor(16) as readers:
        found = {id: summary for id, summary in zip(ids, readers.map(current, ids), strict=True) if summary}
    if found != cached:
        LaunchSummaries(launches=found).try_write(root, LaunchSummaries.NAME)
    return {id: summary for id, summary in found.items() if is_wanted(summary)}
