"""Drawing samples from a checkpoint."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from duo_scale.config.recipe import Sampling
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.evaluation.counts import entropies
from duo_scale.models.dit import Denoiser
from duo_scale.registry.records import SampleResult
from duo_scale.runtime.progress import Progress
from duo_scale.runtime.world import World
from duo_scale.sampling import ancestral
from duo_scale.tasks.context import Context
from duo_scale.tasks.networks import load_network
from duo_scale.tasks.specs import SampleTask
from duo_scale.version import code_version


def prompt_tokens(prompt: str, tokenizer: Tokenizer, length: int) -> list[int]:
    """The fixed start of each sample: BOS and the prompt, or nothing."""
    tokens = [tokenizer.bos, *tokenizer.encode([prompt])[0]] if prompt else []
    if len(tokens) >= length - 1:
        raise UserError(
            f"the prompt has {len(tokens) - 1} tokens, which leaves no room in a sample of length {length}; "
            f"use at most {length - 3}"
        )
    return tokens


def draw(
    network: Denoiser,
    tokenizer: Tokenizer,
    settings: Sampling,
    length: int,
    rows_at_once: int,
    world: World,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> np.ndarray:
    """Tokens [count, length] on every worker. Batches are dealt out whole, whatever the workers."""
    prefix = torch.tensor(
        prompt_tokens(settings.prompt, tokenizer, length), dtype=torch.long, device=world.device
    )
    size = min(rows_at_once, settings.count)
    turns = math.ceil(settings.count / (size * world.size))
    calls, total = itertools.count(1), turns * ancestral.network_calls(settings.steps)
    tokens = torch.zeros(turns * world.size * size, length, dtype=torch.long)
    for start in range(world.rank * size, len(tokens), world.size * size):
        indices = torch.arange(start, start + size, device=world.device)
        tokens[start : start + size] = ancestral.sample(
            network, settings, indices, length, prefix, lambda: advance(next(calls), total)
        )
    return world.total(tokens)[: settings.count].numpy()


def sample(task: SampleTask, context: Context) -> None:
    entry, world, settings = context.registry.resolve(task.ref), context.world, task.settings
    network, sha256 = load_network(entry, world.device, context.numerics(task.resources))
    tokenizer, length = entry.run.tokenizer(), entry.run.record.recipe.data.length
    name = f"sample {entry.ref} ({settings.steps} steps)"

    def advance(done: int, total: int) -> None:
        context.stop_if_asked()
        context.report(Progress(name, done, total + 1))

    tokens = draw(network, tokenizer, settings, length, task.resources.rows_at_once(length), world, advance)
    entropy = entropies(tokens)
    result = SampleResult(
        step=entry.checkpoint.step,
        weights_sha256=sha256,
        code_version=code_version(),
        settings=settings,
        network_calls=ancestral.network_calls(settings.steps),
        entropy=entropy.mean(),
        entropy_stderr=entropy.std(ddof=1) / math.sqrt(len(entropy)) if len(entropy) > 1 else None,
        texts=[tokenizer.decode(row) for row in tokens.tolist()],
        tokens=tokens.tolist(),
    )
    world.on_leader(lambda: entry.run.add_result(task.key(entry), result))
    context.report(Progress(name, 1, 1, {"entropy": f"{result.entropy:.3f}"}))
