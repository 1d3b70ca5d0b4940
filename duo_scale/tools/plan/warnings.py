"""What is wasteful or unknown in a plan, and worth a warning."""

from collections.abc import Iterator

from duo_scale.config.recipe import Recipe
from duo_scale.sizing.workload import Workload
from duo_scale.tools.plan import compute
from duo_scale.tools.plan.inventory import Inventory

_PADDING_WORTH_A_WARNING = 0.1
_SHORT_INTERVAL_SECONDS = 120


def plan_warnings(work: Workload, inventory: Inventory) -> Iterator[str]:
    recipe = work.recipe
    layout = work.layout
    if unknown := [item.name for item in inventory.items if item.rows is None]:
        yield f"The totals leave out text whose size is unknown until it is read: {', '.join(unknown)}."
    yield from _batch_warnings("train", work, distilling=False)
    further = recipe.distill.also if recipe.distill else {}
    for alone in work.for_each_distiller():
        kind = alone.distiller.kind
        section = f"distill.also.{kind}" if kind in further else "distill"
        yield from _batch_warnings(section, alone, distilling=True)
    if layout.nodes > 1 and len(layout.mesh) == 1:
        yield "The weights are sharded across nodes, which is slower. Use whole nodes of two or more GPUs."
    if work.dense_steps:
        yield f"τ is too warm to truncate for {len(work.dense_steps):,} steps: they use the dense softmax."
    if recipe.resources.device == "cpu":
        yield "The recipe sets resources.device to cpu, but the memory and hours here are those of GPUs."
        if recipe.resources.max_gpu_hours:
            yield "The spending cap counts each CPU worker as a GPU, so it is reached sooner than planned."


def _batch_warnings(section: str, work: Workload, distilling: bool) -> Iterator[str]:
    """Warns if the batch in this section of the recipe leaves workers idle, or has them compute padding."""
    workers = work.layout.workers
    batch = work.batch(distilling)
    padding = 1 - batch / compute.rows_a_step(work.for_stage(distilling), distilling)
    if workers > batch:
        yield (
            f"{section}.batch is {batch}, so on Ray and SLURM that stage asks for only {batch} of the "
            f"{workers} workers."
        )
    elif padding > _PADDING_WORTH_A_WARNING:
        yield (
            f"{padding:.0%} of the rows in {section} are padding: its batch of {batch} does not divide "
            f"evenly among {workers} workers and their micro-batches."
        )


def sweep_warnings(recipe: Recipe) -> Iterator[str]:
    if recipe.sweep is None:
        return
    if recipe.sweep.asha or recipe.sweep.budget.worker_hours:
        yield "Each trial is priced to its last step. ASHA or the budget will stop some sooner."
    if recipe.sweep.search == "optuna":
        yield "A trial that the search has yet to choose is priced as a random draw from the space."
    if any(key.startswith("data") for key in recipe.sweep.space):
        yield "The sweep varies the data. The vocabulary and the shards here are those of its base recipe."


def checkpoint_warnings(work: Workload, training_gpu_hours: float) -> Iterator[str]:
    """Warns if a long run would write a checkpoint every minute or two."""
    cadence = work.recipe.cadence
    seconds = 3600 * training_gpu_hours / work.layout.workers
    interval = seconds * cadence.checkpoint_every / max(1, work.recipe.train.steps)
    if cadence.checkpoint_minutes is None and interval < _SHORT_INTERVAL_SECONDS and seconds > 3600:
        yield (
            f"A checkpoint will be written every {interval:.0f} s or so. To save by the clock, add "
            "--set cadence.checkpoint_minutes=10."
        )
