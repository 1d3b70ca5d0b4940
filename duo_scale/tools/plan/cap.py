"""Whether the work that is left fits under the spending cap, and where it stops if not."""

from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.tools.plan.costs import PlannedTask


@dataclass(frozen=True)
class PlannedCap:
    """The cap, beside what has been spent and what all the work needs. Each is in GPU hours."""

    gpu_hours: float
    spent: float
    needed: float
    will_be_reached: bool
    # The task that the cap stops. A sweep has none, as its trials may run side by side.
    stops_in: str | None
    # If that task trains, this is about how many of its steps it will have taken.
    steps_done: int | None


def planned_cap(gpu_hours: float, spent: float, tasks: Sequence[PlannedTask], is_sweep: bool) -> PlannedCap:
    # `score` and `lm-eval` are commands of their own, which no cap covers.
    left = [task for task in tasks if task.gpu_hours_left and task.kind != "score"]
    needed = spent + sum(task.gpu_hours_left for task in left)
    room = max(0, gpu_hours - spent)
    for task in left:
        if task.gpu_hours_left <= room:
            room -= task.gpu_hours_left
        elif is_sweep:
            return PlannedCap(gpu_hours, spent, needed, True, None, None)
        else:
            steps_done = _steps_done_after(task, room)
            return PlannedCap(gpu_hours, spent, needed, True, f"{task.kind} {task.name}", steps_done)
    return PlannedCap(gpu_hours, spent, needed, False, None, None)


def _steps_done_after(task: PlannedTask, gpu_hours: float) -> int | None:
    if task.steps is None or task.steps_done is None:
        return None
    return task.steps_done + int((task.steps - task.steps_done) * gpu_hours / task.gpu_hours_left)
