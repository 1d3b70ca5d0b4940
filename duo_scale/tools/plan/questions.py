"""What `score` and `lm-eval` would cost. Tokens are guessed from bytes, as there may be no tokenizer yet."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from duo_scale.config.recipe import HarnessSettings, ItemScoring, Sampling
from duo_scale.extras import require_extra
from duo_scale.models.network import Cost
from duo_scale.sampling.base import FREE
from duo_scale.sampling.windows import overlap, window_starts
from duo_scale.sizing.workload import Workload
from duo_scale.tasks.drawing import sample_batch
from duo_scale.tools.plan.corpora import bytes_a_token


class Questions(NamedTuple):
    """The pairs of a prompt and a response that one task scores, and the answers that it generates."""

    name: str
    pairs: Sequence[tuple[str, str]]
    scoring: ItemScoring
    answers: Sequence[Sampling] = ()


def of_harness(task: str, settings: HarnessSettings) -> Questions:
    """Returns the questions of an lm-eval task, whose data is fetched."""
    require_extra("lm_eval")
    from duo_scale.evaluation.harness import requests_of, sampling_for, scored_pair

    pairs = []
    answers = []
    for request in requests_of([task], settings):
        if request.request_type == "generate_until":
            prompt, options = request.args
            answers.append(sampling_for(options, [prompt], settings))
        else:
            pairs.append(scored_pair(request))
    return Questions(task, pairs, settings.scoring, answers)


def cost_of(questions: Questions, work: Workload, trained_on_pairs: bool) -> tuple[int, float]:
    """Returns the tokens of all the rows that the questions need, and the FLOPs that those take."""

    def flops(cost: Cost, length: int) -> float:
        return work.network.flops_of(cost, length, work.padded_vocabulary)

    costs = _scoring_costs(questions.scoring, work)
    tokens = 0
    total = 0.0
    for prompt, response in questions.pairs:
        for length in _row_lengths(prompt, response, work, trained_on_pairs):
            tokens += length
            total += sum(flops(cost, length) for cost in costs)
    for answer in questions.answers:
        given = [0] * (1 + _tokens_in(answer.prompts[0], work))
        windows = len(window_starts(given + [FREE] * (answer.new_tokens or 1), work.length))
        tokens += windows * work.length
        total += windows * flops(_sampling_cost(answer.steps, work), work.length)
    return tokens, total


def _tokens_in(text: str, work: Workload) -> int:
    return math.ceil(len(text.encode(errors="replace")) / bytes_a_token(work.vocabulary))


def _sampling_cost(steps: int, work: Workload) -> Cost:
    batch = sample_batch(work.method, Sampling(steps=steps, count=1), torch.arange(1), work.length)
    return work.sampling_cost(work.method.row_sampler(), batch)


def _scoring_costs(scoring: ItemScoring, work: Workload) -> list[Cost]:
    """Returns the work on one row: its likelihood, and any check that the response is the greedy one."""
    is_causal = work.method.is_causal
    draws = 1 if is_causal else scoring.draws
    one_draw = work.method.scoring_cost("strict")
    costs = [Cost(draws * one_draw.body, draws * one_draw.head)]
    if scoring.greedy_steps:
        costs.append(Cost(0, 1) if is_causal else _sampling_cost(scoring.greedy_steps, work))
    return costs


def _row_lengths(prompt: str, response: str, work: Workload, trained_on_pairs: bool) -> list[int]:
    """Returns the length of each row that scores a pair. A long response goes on in overlapping rows."""
    prompt_tokens = _tokens_in(prompt, work)
    response_tokens = _tokens_in(response, work)
    # Each row spends two places on BOS and EOS.
    room = work.length - 2
    stride = room - overlap(work.length)
    in_first_row = max(stride, room - prompt_tokens)
    later_rows = math.ceil(max(0, response_tokens - in_first_row) / stride)
    is_padded = trained_on_pairs and prompt_tokens > 0 and not work.method.is_causal
    first = work.length if is_padded else min(work.length, prompt_tokens + response_tokens + 2)
    return [first] + [work.length] * later_rows
