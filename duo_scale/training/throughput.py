"""How fast a run goes: tokens and FLOPs a second, and the time spent waiting for data."""

import time
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


class Throughput:
    """Measures the speed since it was last restarted."""

    def __init__(self, tokens_per_step: int, flops_per_step: float, peak_rate: float) -> None:
        """All three arguments are totals over the workers."""
        self._tokens = tokens_per_step
        self._flops = flops_per_step
        self._peak = peak_rate
        self.restart()

    @property
    def least_step_seconds(self) -> float:
        """This is how long a step's arithmetic would take at the devices' peak rate."""
        return self._flops / self._peak

    def restart(self) -> None:
        self._since = time.monotonic()
        self.waited = 0.0

    def timed(self, items: Iterator[T]) -> Iterator[T]:
        """Yields the items, and adds the time that each takes to come to `waited`."""
        started = time.monotonic()
        for item in items:
            self.waited += time.monotonic() - started
            yield item
            started = time.monotonic()

    def figures(self, steps: int, longest_wait: float) -> dict[str, float]:
        seconds = time.monotonic() - self._since
        return {
            "tokens_per_second": steps * self._tokens / seconds,
            "flop_utilisation": steps * self._flops / seconds / self._peak,
            "data_wait_seconds": longest_wait / steps,
        }
