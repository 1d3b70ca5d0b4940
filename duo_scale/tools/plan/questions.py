"""What `score` and `lm-eval` would cost. Tokens are guessed from bytes, as there may be no tokenizer yet."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from duo_scale.config.recipe import HarnessSettings, ItemScoring, Sampling
from duo_scale.models.network import Cost
from duo_scale.runtime.extras import require_extra
from duo_scale.sampling.base import FREE
from duo_scale.sampling.windows import overlap, window_starts
from duo_scale.sizing.workload import Workload
from duo_scale.tasks.drawing import sample_batch
from duo_scale.tools.plan.corpora import bytes_a_token


class Questions(NamedTuple):
    name: str
    pairs: Sequence[tuple[str, str]]
    scoring: ItemScoring
    answers: Sequence[Sampling] = ()


def of_harness(task: str, settings: HarnessSettings) -> Questions:
    require_extra("lm_eval")
    from duo_scale.evaluation.harness import requests_of, sampling_for, scored_pair

    requests = requests_of([task], settings)
    pairs = [scored_pair(each) for each in requests if each.request_type != "generate_until"]
    asked = (each.args for each in requests if each.request_type == "generate_until")
    return Questions(
        task, pairs, settings.scoring, [sampling_for(how, [text], settings) for text, how in asked]
    )


def cost_of(asked: Questions, work: Workload, has_pairs: bool) -> tuple[int, float]:
    """The tokens of all the rows, and the FLOPs that they take."""
    method, length, room = work.method, work.length, work.length - 2

    def tokens(text: str) -> int:
        return math.ceil(len(text.encode(errors="replace")) / bytes_a_token(work.vocabulary))

    def sampling(steps: int) -> Cost:
        batch = sample_batch(method, Sampling(steps=steps, count=1), torch.arange(1), length)
        return work.sampling_cost(method.own_sampler(), batch)

    def flops(cost: Cost, size: int) -> float:
        return work.network.flops_of(cost, size, work.padded_vocabulary)

    passes, greedy = 1 if method.is_causal else asked.scoring.draws, asked.scoring.greedy_steps
    costs = [Cost(*(passes * each for each in method.scoring_cost("strict")))]
    costs += [sampling(greedy) if not method.is_causal else Cost(0, 1)] if greedy else []
    sizes = []
    for prompt, response in ((tokens(prompt), tokens(response)) for prompt, response in asked.pairs):
        stride = room - overlap(length)
        later = math.ceil(max(0, response - max(stride, room - prompt)) / stride)
        is_padded = has_pairs and prompt and not method.is_causal
        sizes += [length if is_padded else min(length, prompt + response + 2), *[length] * later]
    total, windows = sum(flops(cost, size) for size in sizes for cost in costs), 0
    for each in asked.answers:
        count = len(
            window_starts([0] * (1 + tokens(each.prompts[0])) + [FREE] * (each.new_tokens or 1), length)
        )
        total, windows = total + count * flops(sampling(each.steps), length), windows + count
    return sum(sizes) + windows * length, total
