"""The GPU hours that runs have used over all their launches, and the cap on them."""

import logging
from collections.abc import Iterator
from datetime import datetime
from typing import ClassVar, Literal

from duo_scale.errors import CapReachedError, DamagedError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.records import Checkpoint, Launched
from duo_scale.registry.run import SPENDING, Run
from duo_scale.storage.records import Part, Record

log = logging.getLogger(__name__)

Activity = Literal["training", "evaluation"]


class Spending(Record):
    """The time that one start of the workers has given to one run. It is rewritten as that grows."""

    FORMAT: ClassVar[str] = "duo-scale/spending"

    # This tells the run from a deleted one of the same name, whose launch may still be writing.
    run_created: str
    launch: str
    activity: Activity
    workers: int
    seconds: float

    @property
    def gpu_hours(self) -> float:
        return self.workers * self.seconds / 3600


class SpendingCap(Part):
    """The most GPU hours that the runs of one command may use together."""

    gpu_hours: float
    runs: list[str]
    # The model of `reproduce --model`. Only its evaluation counts, as the command did not train it.
    given: str | None = None

    def hours_spent(self, registry: Registry) -> float:
        spent = [part for run in map(registry.find, self.runs) if run for part in spending_of(run)]
        if self.given and (given := registry.find(self.given)):
            spent += [part for part in spending_of(given) if part.activity == "evaluation"]
        return sum(part.gpu_hours for part in spent)

    def error(self, what_happened: str, hours_spent: float) -> CapReachedError:
        return CapReachedError(
            f"{what_happened}, as the spending cap is reached: this command's runs have used "
            f"{hours_spent:,.5g} of {self.gpu_hours:,.10g} GPU hours. To go on, run it again with a higher "
            "--set resources.max_gpu_hours=HOURS; `duo-scale plan` says how many it needs"
        )


def spending_of(run: Run) -> list[Spending]:
    """Returns all that is known of the run's time on workers."""
    recorded = []
    for name in run.store.list(SPENDING):
        try:
            recorded.append(Spending.read(run.store, f"{SPENDING}/{name}"))
        except (DamagedError, FileNotFoundError) as error:
            log.warning("%s; going on without it.", error)
    recorded = [part for part in recorded if part.run_created == run.record.created]
    metered = {part.launch for part in recorded if part.activity == "training"}
    return recorded + [part for part in _shown_by_journal(run) if part.launch not in metered]


def _shown_by_journal(run: Run) -> Iterator[Spending]:
    """Yields the time from each start to its last checkpoint.

    That is all that is known of a launch that left no record of its own, as those of earlier releases did.
    """
    start: Launched | None = None
    since = datetime.min
    for entry in run.journal.entries.values():
        event = entry.event
        time = datetime.fromisoformat(entry.time)
        if isinstance(event, Launched):
            start = event
            since = time
        # A checkpoint with no rows may have been entered by a repair, long after the launch.
        elif start and start.launch and isinstance(event, Checkpoint) and event.history:
            seconds = max(0, (time - since).total_seconds())
            yield Spending(
                run_created=run.record.created,
                launch=start.launch,
                activity="training",
                workers=start.workers,
                seconds=seconds,
            )
            since = time
