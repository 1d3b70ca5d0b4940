"""What a backend gives a task."""

from collections.abc import Callable
from dataclasses import dataclass, field

from duo_scale.config.recipe import Resources
from duo_scale.errors import StoppedError
from duo_scale.evaluation.generative import Judge
from duo_scale.evaluation.metrics import Samples
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.progress import Progress, ProgressSink
from duo_scale.runtime.watchdog import Watchdog
from duo_scale.runtime.world import World


@dataclass(frozen=True)
class Context:
    """Holds the root, the workers and the channels to the backend, for all the tasks of a stage."""

    registry: Registry
    world: World
    report: ProgressSink
    should_stop: Callable[[], bool]
    launch: str | None = None
    # Judges are kept from one task to the next: a large judge takes longer to load than to use.
    judges: dict[str, Judge] = field(default_factory=dict)
    # The same goes for real text with its features.
    real: dict[str, Samples] = field(default_factory=dict)
    watchdog: Watchdog = field(default_factory=Watchdog)

    def numerics(self, resources: Resources) -> Numerics:
        return Numerics.choose(self.world.device, resources.precision, resources.compile)

    def stop_if_asked(self) -> None:
        """Stops work that has nothing to save, if asked. Every worker must call this equally often."""
        if any(self.world.gather(self.should_stop())):
            raise StoppedError("stopped")

    def advancing(self, task: str) -> Callable[[int, int], None]:
        """Returns a callback that shows a task's progress, short of its end, and stops it if asked."""

        def advance(done: int, total: int) -> None:
            self.stop_if_asked()
            self.watchdog.expect(f"a batch of {task}" if done < total else None)
            self.report(Progress(task, done, total + 1))

        return advance
