"""The task that scores responses, given their prompts."""

from collections.abc import Sequence

from duo_scale.config.recipe import Form, FormChoice, ItemScoring
from duo_scale.data.too_long import share_to_allow
from duo_scale.errors import UserError
from duo_scale.evaluation.conditional import ItemScorer
from duo_scale.evaluation.items import Framing, Item
from duo_scale.models.network import Network
from duo_scale.registry.records import RunRecord
from duo_scale.registry.results import ItemsResult
from duo_scale.registry.run import Run
from duo_scale.runtime.progress import Progress
from duo_scale.runtime.world import World
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import ItemsTask
from duo_scale.tasks.networks import load_network, method_in
from duo_scale.version import code_version


def framing_of(run: Run, form: FormChoice | None) -> Framing:
    """Returns how items are laid out in the run's rows: as `form` says, or else as it was trained."""
    record = run.record
    implied: Form = "pair" if record.trained_on_pairs else "text"
    method = record.method
    length = record.recipe.data.length
    return Framing(run.tokenizer(), length, method.is_left_to_right, form or implied, method.block or 1)


def require_few_cuts(framing: Framing, allowed: float, items: Sequence[Item], subject: str) -> int:
    """Counts the prompts that would lose their start, and refuses more than the share that is allowed."""
    lengths = [length for length in map(framing.needed_length, items) if length > framing.length]
    if items and len(lengths) / len(items) > allowed:
        raise UserError(
            f"{len(lengths):,} of the {len(items):,} prompts of {subject} are too long for a row of "
            f"{framing.length} tokens, and at most {100 * allowed:g}% may lose their start. A model with a "
            f"data.length of {max(lengths)} would read them all. To go on with them cut, add "
            f"--max-too-long {share_to_allow(len(lengths), len(items)):g}, or in Python max_too_long"
        )
    return len(lengths)


def require_scorable(record: RunRecord) -> None:
    """Refuses a method that cannot keep a prompt clean while it scores the response."""
    if record.method.has_continuous_latents:
        raise UserError(
            f"{record.method.title} adds noise to every position, so it cannot score single items"
        )


def scorer_of(
    network: Network, run: Run, settings: ItemScoring, rows_at_once: int, world: World
) -> ItemScorer:
    require_scorable(run.record)
    framing = framing_of(run, settings.form)
    return ItemScorer(network, method_in(run.record), framing, settings, rows_at_once, world)


def score_items(task: ItemsTask, context: Context) -> None:
    """Scores the task's items on all the workers, and stores the scores as one result."""
    entry = context.registry.resolve(task.ref)
    world = context.world
    # Rows come in every length, and each would be compiled anew.
    numerics = context.numerics(task.resources.model_copy(update={"compile": "none"}))
    network, sha256 = load_network(entry, world.device, numerics)
    rows_at_once = task.resources.rows_at_once(entry.run.record.recipe.data.length)
    scorer = scorer_of(network, entry.run, task.settings, rows_at_once, world)
    name = f"score {entry.ref}"
    result = ItemsResult(
        step=entry.checkpoint.step,
        weights_sha256=sha256,
        code_version=code_version(),
        precision=numerics.precision,
        settings=task.settings,
        scores=scorer(task.items, context.advancing(name)),
    )
    world.on_leader(lambda: entry.run.add_result(task.key(entry), result))
    context.report(Progress(name, 1, 1, {"items": f"{sum(map(len, result.scores)):,}"}))
