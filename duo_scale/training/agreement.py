"""How workers agree on stopping or saving without making a step wait."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from duo_scale.runtime.world import World

# The time that an answer is allowed for each worker, which is some three times what gloo needs.
_SECONDS_A_WORKER = 3e-4
# Beside a step this long the wait is nothing, and another step might outlast a scheduler's warning.
_SLOW_STEP_SECONDS = 1


class Agreement:
    """Flags go out after one step and are read some steps later, by every worker at the same one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._last_sent = time.monotonic()
        self._answer: Callable[[], Tensor] | None = None
        # How many steps pass between sending the flags and reading the answer.
        self._lag = 0
        self._steps_left = 0

    def poll(self, flags: list[bool]) -> list[bool]:
        """Returns which flags any worker is known to have raised. Call it once after every step."""
        if self._world.size == 1:
            return flags
        if self._answer is None:
            now = time.monotonic()
            step_seconds = (now - self._last_sent) / (self._lag + 1)
            self._last_sent = now
            # A step's time travels with the flags, so that all workers derive the same lag from it.
            self._answer = self._world.start_maximum(torch.tensor([*flags, step_seconds]))
            self._steps_left = self._lag
        if self._steps_left:
            self._steps_left -= 1
            return [False] * len(flags)
        *raised, step_seconds = self._answer().tolist()
        self._answer = None
        if step_seconds < _SLOW_STEP_SECONDS:
            self._lag = math.ceil(_SECONDS_A_WORKER * self._world.size / step_seconds)
        else:
            self._lag = 0
        return list(map(bool, raised))
