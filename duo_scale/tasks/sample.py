"""The task that draws samples from a checkpoint."""

import logging

import numpy as np
from torch import Tensor

from duo_scale.errors import StoppedError
from duo_scale.evaluation.metrics import Entropy, Samples, mean_and_stderr
from duo_scale.registry.partial_samples import PartialSampleStore
from duo_scale.registry.results import SampleResult
from duo_scale.registry.run import Run
from duo_scale.runtime.progress import Progress
from duo_scale.tasks.context import Context
from duo_scale.tasks.drawing import decode_tokens, draw
from duo_scale.tasks.evaluation_specs import SampleTask
from duo_scale.tasks.networks import load_network
from duo_scale.version import code_version

log = logging.getLogger(__name__)

# The report animates the first sample's denoising with so many frames, of so many tokens each.
_FRAMES = 24
_FRAME_TOKENS = 64


def sample(task: SampleTask, context: Context) -> None:
    """Draws the task's samples and stores them. If it is stopped, it saves those that it has drawn."""
    entry = context.registry.resolve(task.ref)
    world = context.world
    settings = task.settings
    numerics = context.numerics(task.resources)
    network, sha256 = load_network(entry, world.device, numerics)
    rows_at_once = task.resources.rows_at_once(entry.run.record.recipe.data.length)
    name = f"sample {task.title}"
    states: list[Tensor] = []
    is_animated = settings.is_unconditioned and not entry.run.record.method.is_left_to_right
    key = world.on_leader(lambda: task.key(entry))
    partial = PartialSampleStore(entry.run.store, key, numerics.precision)
    earlier = world.on_leader(partial.read)
    if earlier and world.is_leader:
        begun = sum(number < settings.rows for number in earlier)
        log.info("Going on with %d of the %d samples drawn or begun.", begun, settings.rows)
    if is_animated:
        # Its frames were not kept, so the first batch is drawn again.
        earlier.pop(0, None)

    def watch(row: Tensor) -> None:
        if is_animated:
            states.append(row[:_FRAME_TOKENS].clone())

    advance = context.advancing(name)
    try:
        drawn = draw(network, entry.run, settings, rows_at_once, world, advance, watch, earlier, partial.add)
    except StoppedError:
        # All workers stop at the same call, and none may leave before the others have saved.
        world.on_all(partial.save)
        raise
    entropy, stderr = mean_and_stderr(Entropy(), Samples(drawn.texts, drawn.tokens))
    result = SampleResult(
        step=entry.checkpoint.step,
        weights_sha256=sha256,
        code_version=code_version(),
        precision=numerics.precision,
        settings=settings,
        entropy=entropy,
        entropy_stderr=stderr,
        frames=_frames(states, entry.run),
        **vars(drawn),
    )
    world.on_leader(lambda: entry.run.add_result(key, result, lambda old: task.is_right(old, entry)))
    world.on_leader(partial.delete)
    context.report(Progress(name, 1, 1, {"entropy": f"{result.entropy:.3f}"}))


def _frames(states: list[Tensor], run: Run) -> tuple[tuple[int, list[str]], ...]:
    """Returns evenly spaced frames: the number of network calls so far, and each token's text."""
    tokenizer = run.tokenizer()
    calls = np.linspace(1, len(states), min(_FRAMES, len(states))).round().astype(int).tolist()
    return tuple(
        (call, decode_tokens(states[call - 1].tolist(), tokenizer, run.record.method)) for call in calls
    )
