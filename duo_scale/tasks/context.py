"""What a backend gives a task."""

from collections.abc import Callable
from dataclasses import dataclass

from duo_scale.config.recipe import Resources
from duo_scale.errors import StoppedError
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.progress import ProgressSink
from duo_scale.runtime.world import World


@dataclass(frozen=True)
class Context:
    registry: Registry
    world: World
    report: ProgressSink
    should_stop: Callable[[], bool]

    def numerics(self, resources: Resources) -> Numerics:
        return Numerics.choose(self.world.device, resources.precision, resources.compile)

    def stop_if_asked(self) -> None:
        """For work that has nothing to save. Every worker must call it equally often."""
        if any(self.world.gather(self.should_stop())):
            raise StoppedError("stopped")
