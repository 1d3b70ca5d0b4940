"""Running lm-eval's tasks on one of our models. Import this module only after `require_extra`."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lm_eval
from lm_eval.api.model import LM
from lm_eval.api.utils import maybe_delimit
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from duo_scale.config.recipe import Form, HarnessSettings, Sampling
from duo_scale.config.turns import as_prompt
from duo_scale.config.validation import validate
from duo_scale.errors import DuoScaleError, UserError, first_line
from duo_scale.evaluation.items import Item, grouped
from duo_scale.registry.results import ItemScore

_BOOTSTRAP_ROUNDS = 1000
_SUPPORTED = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
# Settings of other backends, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "no_repeat_ngram_size": (0,),
    "min_new_tokens": (0,),
    "top_k": (0, -1),
    "min_p": (0,),
    "typical_p": (1,),
}
# These narrow a draw, and so change nothing where the likeliest token is taken.
_NARROWING = {"top_k", "min_p", "typical_p"}


def scored_pair(request: Any, form: Form | None = None) -> tuple[str, str]:
    """Returns the prompt and the response that an lm-eval request asks to score."""
    if request.request_type == "loglikelihood_rolling":
        return "", request.args[0]
    prompt, response = request.args
    if form == "pair" and prompt:
        # lm-eval joins a choice to its context with white space, which is no part of a pair's response.
        response = response.lstrip() or response
    return prompt, response


def sampling_for(options: dict[str, Any], prompts: Sequence[str], settings: HarnessSettings) -> Sampling:
    """Returns the settings for a task's `generation_kwargs`, and refuses those that are unsupported."""
    asked = normalize_gen_kwargs(options)
    is_greedy = not asked["do_sample"] or asked.get("top_k") == 1
    ignorable = _SUPPORTED | _NARROWING if is_greedy else _SUPPORTED
    unsupported = [
        f"{name}: {value}"
        for name, value in asked.items()
        if name not in ignorable and value is not None and value not in _NEUTRAL.get(name, ())
    ]
    if unsupported:
        raise UserError(
            f"the task's generation_kwargs ask for {', '.join(unsupported)}, which duo-scale's samplers "
            f"lack. Run a copy of the task that keeps to {', '.join(sorted(_SUPPORTED))}"
        )
    wanted = {"prompts": prompts, "new_tokens": asked["max_gen_toks"], "temperature": 0}
    if not is_greedy:
        wanted |= {"temperature": asked.get("temperature", 1), "top_p": asked.get("top_p", 1)}
    return validate(
        Sampling, {"steps": settings.steps, "count": 1, "seed": settings.seed, **wanted}, "the task"
    )


class Adapter(LM):
    """One of our models behind lm-eval's interface.

    For a diffusion model, each log-likelihood is a Monte Carlo estimate of a lower bound.
    `count_cuts` is given a task's items and its name before they are scored, and may refuse them.
    """

    def __init__(
        self,
        score: Callable[[list[Item]], list[list[ItemScore]]],
        answer: Callable[[Sampling], list[str]],
        count_cuts: Callable[[list[Item], str], int],
        settings: HarnessSettings,
    ) -> None:
        super().__init__()
        self._score = score
        self._answer = answer
        self._count_cuts = count_cuts
        self.settings = settings
        # For each task, the number of prompts that lost their start.
        self.prompts_cut = Counter[str]()

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval caches the chats that it has laid out."""
        return "duo-scale"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Makes few-shot examples the earlier turns of a chat, which is laid out later as in training.

        A task's description and the start of an answer stay in the question, where plain text has them.
        """
        if self.settings.form != "pair":
            raise UserError('apply_chat_template needs a model of pairs, or for_lm_eval(form="pair")')
        turns = [dict(turn) for turn in chat_history]
        if turns[0]["role"] == "system":
            description = turns.pop(0)["content"]
            turns[0]["content"] = description + turns[0]["content"]
        if turns[-1]["role"] == "assistant":
            start = turns.pop()["content"]
            turns[-1]["content"] = maybe_delimit(turns[-1]["content"], start)
        for answer in turns[1::2]:
            answer["content"] = answer["content"].lstrip()
        return as_prompt(turns)

    def _note_cuts(self, requests: list[Any], pairs: list[tuple[str, str]]) -> None:
        by_task = defaultdict[str, list[tuple[str, str]]](list)
        for request, pair in zip(requests, pairs, strict=True):
            by_task[request.task_name].append(pair)
        for task, own in by_task.items():
            self.prompts_cut[task] += self._count_cuts(grouped(own).items, f"the task {task}")

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [scored_pair(request, self.settings.form) for request in requests]
        self._note_cuts(requests, pairs)
        grouping = grouped(pairs)
        scores = grouping.by_pair(self._score(grouping.items))
        return [(score.log_likelihood, bool(score.is_greedy)) for score in scores]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [score for score, _ in self.loglikelihood(requests)]

    def generate_until(self, requests: list[Any]) -> list[str]:
        # Task by task, so that a task's answers do not depend on which others are run with it.
        groups: dict[tuple[str, str], list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault((request.task_name, repr(request.args[1])), []).append(number)
        draws = []
        for numbers in groups.values():
            prompts = [requests[number].args[0] for number in numbers]
            draws.append(sampling_for(requests[numbers[0]].args[1], prompts, self.settings))
        # A pair's prompt is never cut. A text's is if it leaves no room for one more character.
        if self.settings.form != "pair":
            prompts = [request.args[0] for request in requests]
            self._note_cuts(requests, [(prompt, prompt.rstrip()[-1:]) for prompt in prompts])
        answers: dict[int, str] = {}
        for numbers, sampling in zip(groups.values(), draws, strict=True):
            until = requests[numbers[0]].args[1].get("until")
            for number, text in zip(numbers, self._answer(sampling), strict=True):
                answers[number] = postprocess_generated_text(text, until, None)
        return [answers[number] for number in range(len(requests))]


@contextlib.contextmanager
def _as_user_errors(names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except DuoScaleError:
        raise
    # A task's data, templates and code raise many kinds.
    except Exception as error:
        raise UserError(f"lm-eval cannot run {', '.join(names)}: {first_line(error)}") from None


def _manager(names: Sequence[str]) -> TaskManager:
    """Returns a task manager. It lists lm-eval's own tasks only if needed, as that takes many seconds."""
    return TaskManager(include_defaults=not all(map(os.path.isfile, names)))


def requests_of(names: Sequence[str], settings: HarnessSettings) -> list[Any]:
    """Returns the requests that the tasks would make of a model."""
    with _as_user_errors(names):
        tasks = _manager(names).load(list(names))["tasks"].values()
        for task in tasks:
            task.set_fewshot_seed(seed=0)
            if settings.shots is not None and task.get_config("num_fewshot") != 0:
                task.set_config("num_fewshot", settings.shots)
            task.build_all_requests(limit=settings.limit)
        return [request for task in tasks for request in task.instances for _ in range(request.repeats)]


def run_tasks(adapter: Adapter, names: Sequence[str], settings: HarnessSettings) -> Iterator[dict[str, Any]]:
    """Yields what a HarnessResult holds of each task and group."""
    # Its bootstrap would fork a process that has threads.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    with _as_user_errors(names):
        found = lm_eval.simple_evaluate(
            adapter,
            tasks=list(names),
            task_manager=_manager(names),
            num_fewshot=settings.shots,
            limit=settings.limit,
            bootstrap_iters=_BOOTSTRAP_ROUNDS,
            log_samples=False,
            apply_chat_template=settings.form == "pair",
            fewshot_as_multiturn=settings.form == "pair",
        )
    for task, figures in found["results"].items():
        # A key is METRIC,FILTER or METRIC_stderr,FILTER.
        metrics = {
            key.removesuffix(",none"): (_finite(value), _finite(figures.get(key.replace(",", "_stderr,", 1))))
            for key, value in figures.items()
            if "," in key and "_stderr," not in key
        }
        version = found["versions"].get(task)
        yield {
            "task": task,
            "task_version": None if version is None else str(version),
            "lm_eval_version": lm_eval.__version__,
            "shots": found["n-shot"].get(task),
            "documents": figures.get("sample_len"),
            "metrics": metrics,
            "prompts_cut": _prompts_cut(task, found.get("group_subtasks", {}), adapter.prompts_cut),
        }


def _prompts_cut(name: str, members: dict[str, list[str]], by_task: Counter[str]) -> int:
    """Counts the prompts that were cut in a task, or in all the tasks of a group."""
    return by_task[name] + sum(_prompts_cut(member, members, by_task) for member in members.get(name, ()))


def _finite(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
