"""What is wasteful or unknown in a plan, and worth a warning."""

from collections.abc import Iterator

from duo_scale.sizing.workload import Workload
from duo_scale.tools.plan import compute
from duo_scale.tools.plan.inventory import Inventory

_PADDING_WORTH_A_WARNING = 0.1
_SHORT_INTERVAL_SECONDS = 120


def plan_warnings(work: Workload, inventory: Inventory) -> Iterator[str]:
    recipe, layout = work.recipe, work.layout
    if unknown := [item.name for item in inventory.items if item.rows is None]:
        yield f"The totals leave out text whose size is unknown until it is read: {', '.join(unknown)}."
    for stage, settings in (("train", recipe.train), ("distill", recipe.distill)):
        if settings is None:
            continue
        batch, distilling = settings.batch, stage == "distill"
        padding = 1 - batch / compute.rows_a_step(work.for_stage(distilling), distilling)
        if layout.workers > batch:
            yield (
                f"{stage}.batch is {batch}, so on Ray and SLURM that stage asks for only {batch} of the "
                f"{layout.workers} workers."
            )
        elif padding > _PADDING_WORTH_A_WARNING:
            yield (
                f"{padding:.0%} of the rows in {stage} are padding: its batch of {batch} does not divide "
                f"evenly among {layout.workers} workers and their micro-batches."
            )
    if layout.nodes > 1 and len(layout.mesh) == 1:
        yield "The weights are sharded across nodes, which is slower. Use whole nodes of two or more GPUs."
    if work.dense_steps:
        yield f"τ is too warm to truncate for {len(work.dense_steps):,} steps: they use the dense softmax."
    if recipe.resources.device == "cpu":
        yield "The recipe sets resources.device to cpu, but the memory and hours here are those of GPUs."


def frequent_checkpoints(work: Workload, training_gpu_hours: float) -> Iterator[str]:
    cadence, seconds = work.recipe.cadence, 3600 * training_gpu_hours / work.layout.workers
    interval = seconds * cadence.checkpoint_every / max(1, work.recipe.train.steps)
    if cadence.checkpoint_minutes is None and interval < _SHORT_INTERVAL_SECONDS and seconds > 3600:
        yield (
            f"A checkpoint will be written every {interval:.0f} s or so. To save by the clock, add "
            "--set cadence.checkpoint_minutes=10."
        )
