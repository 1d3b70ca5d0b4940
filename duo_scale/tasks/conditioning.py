"""The tokens that every sample must hold: a prompt, or a text with gaps."""

import re

from duo_scale.config import limits
from duo_scale.config.recipe import Sampling
from duo_scale.data.examples import encode_prompts
from duo_scale.data.shards import Dataset
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.registry.run import Run
from duo_scale.registry.traits import MethodTraits
from duo_scale.sampling.base import FREE
from duo_scale.sampling.windows import overlap
from duo_scale.tasks.networks import method_in

# A piece is an escaped brace, a gap such as {5}, a stray brace or any other character.
# The space before a gap belongs to the gap's first token.
_PIECE = re.compile(r"(\{\{|\}\})| ?\{([1-9][0-9]{0,99})\}|([{}])|(.)", re.DOTALL)


def require_conditional(method: MethodTraits, data: Dataset) -> None:
    """Refuses data with prompts and responses for a method that cannot keep a prompt clean."""
    if data.has_pairs and method.has_continuous_latents:
        raise UserError(
            f"{method.title} adds noise to every position, so it cannot take prompts and responses"
        )


def asks_as_pair(settings: Sampling, run: Run) -> bool:
    """Says whether a prompt is laid out as the first half of a pair, and not as the start of a text."""
    if settings.form:
        return settings.form == "pair"
    return run.record.trained_on_pairs


def are_answers(settings: Sampling, run: Run) -> bool:
    """Says whether the samples are answers, which leave out their prompt and end at EOS."""
    return bool(settings.prompts or (settings.prompt and asks_as_pair(settings, run)))


def ends_at_eos(settings: Sampling, run: Run) -> bool:
    """Says whether a sample ends at the first EOS that it draws. One with no prompt fills its row."""
    return are_answers(settings, run) or bool(settings.prompt and run.record.method.block)


def longest_row(run: Run) -> int:
    """Returns the length of a training row or, if its network can go on in blocks beyond that, its limit."""
    positions = method_in(run.record).architecture.max_positions if run.record.method.block else None
    return positions or run.record.recipe.data.length


def conditioning_rows(settings: Sampling, run: Run) -> list[list[int]]:
    """Returns the start of each sample: BOS and the text with FREE in its gaps, or nothing."""
    if run.record.method.is_causal and (settings.infill or settings.greedy_tail):
        raise UserError(
            "an autoregressive model can neither infill nor take a greedy tail; try a prompt or top-p"
        )
    if run.record.method.block and settings.infill:
        raise UserError("a model with blocks never sees the text after a gap, so it cannot infill")
    if settings.guidance != 1:
        _require_guidable(settings, run)
    _require_within_limits(settings, run.record.recipe.data.length)
    if not (settings.prompt or settings.prompts or settings.infill):
        start_tokens = [run.record.tokenizer.bos] if settings.new_tokens else []
        return [start_tokens] * settings.count
    tokenizer = run.tokenizer()
    prompts = list(settings.prompts or [settings.prompt])
    if settings.infill:
        rows = [_encode_template(settings.infill, tokenizer)]
    elif asks_as_pair(settings, run):
        rows = encode_prompts(prompts, tokenizer)
    else:
        rows = tokenizer.encode([tokenizer.without_bos_and_eos(prompt, at_end=False) for prompt in prompts])
    if asks_as_pair(settings, run):
        _require_room(rows, settings, longest_row(run))
    _require_few_enough(settings.count * sum(map(len, rows)))
    return [[tokenizer.bos, *tokens] for tokens in rows for _ in range(settings.count)]


def _require_guidable(settings: Sampling, run: Run) -> None:
    method = method_in(run.record)
    if not (run.record.trained_on_pairs and method.dropped_prompt_share):
        raise UserError(
            f"guidance needs a model that has learnt to answer without its prompt too, and {run.name} has "
            "not. Train on prompts and responses with --set objective.prompt_dropout=0.1"
        )
    if not (settings.prompt or settings.prompts) or not asks_as_pair(settings, run):
        raise UserError("guidance needs a prompt, in the form of a pair")
    if settings.sampler or method.output != "logits":
        raise UserError("guidance works only with the ancestral samplers, on a network that gives logits")


def _encode_template(template: str, tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens of a text to infill, with FREE in its gaps."""
    start, gaps = _parse_template(template)
    (tokens,) = tokenizer.encode([tokenizer.without_bos_and_eos(start, at_end=False)])
    for gap_length, following_text in gaps:
        tokens += [FREE] * gap_length
        if following_text:
            tokens += tokenizer.encode_continuation(following_text)
    return tokens


def _require_within_limits(settings: Sampling, length: int) -> None:
    """Refuses too large a request before any of it is tokenized or laid out."""
    texts = settings.prompts or (settings.prompt or settings.infill,)
    for number, text in enumerate(texts, 1):
        if len(text) > limits.MOST_PROMPT_CHARACTERS:
            raise UserError(
                f"prompt {number} is over the limit of {limits.MOST_PROMPT_CHARACTERS:,} characters"
            )
    if sum(map(len, texts)) > limits.MOST_CHARACTERS_OF_PROMPTS:
        raise UserError(
            f"the prompts are over the limit of {limits.MOST_CHARACTERS_OF_PROMPTS:,} characters in all; "
            "answer them in parts"
        )
    drawn = settings.new_tokens or 0
    if settings.infill:
        _, gaps = _parse_template(settings.infill)
        drawn += sum(gap_length for gap_length, _ in gaps)
    if drawn > limits.MOST_NEW_TOKENS:
        raise UserError(f"{drawn:,} tokens to draw are over the limit of {limits.MOST_NEW_TOKENS:,} a sample")
    _require_few_enough(settings.rows * max(length, drawn))


def _require_few_enough(tokens: int) -> None:
    if tokens > limits.MOST_SAMPLED_TOKENS:
        raise UserError(
            f"the samples would hold {tokens:,} tokens, over the limit of {limits.MOST_SAMPLED_TOKENS:,}; "
            "draw them in parts, with other seeds or fewer prompts"
        )


def _most_given_tokens(settings: Sampling, length: int) -> int:
    """Returns how many given tokens fit between a row's BOS and EOS. A prompt must leave one to draw."""
    return length - 2 if settings.infill else length - 3


def _require_room(rows: list[list[int]], settings: Sampling, length: int) -> None:
    """Refuses a prompt that fills its row. A model of pairs has only seen a response beside its prompt."""
    most = _most_given_tokens(settings, length)
    for number, tokens in enumerate(rows, 1):
        if len(tokens) <= most:
            continue
        if settings.infill:
            subject = "the text to infill"
        elif settings.prompts:
            subject = f"prompt {number}, {settings.prompts[number - 1]!r:.40},"
        else:
            subject = "the prompt"
        raise UserError(
            f"{subject} has {len(tokens)} tokens, which leaves no room in a sample of length {length}; "
            f"use at most {most}"
        )


def long_texts(rows: list[list[int]], settings: Sampling, run: Run) -> list[list[int]] | None:
    """Returns each sample's whole text with FREE in the gaps, or None if each is just one row."""
    length = run.record.recipe.data.length
    most = _most_given_tokens(settings, length)
    if settings.new_tokens is None and all(len(row) - 1 <= most for row in rows):
        return None

    longest = longest_row(run)

    def tokens_to_add(row: list[int]) -> int:
        wanted = tokens_wanted(row)
        return min(wanted, longest - 1 - len(row)) if asks_as_pair(settings, run) else wanted

    def tokens_wanted(row: list[int]) -> int:
        left_in_row = length - 1 - len(row)
        if settings.new_tokens:
            return settings.new_tokens
        if left_in_row > 0:
            return left_in_row
        # A prompt that fills a row gets one more window. A text to infill has its own gaps.
        return 0 if settings.infill else length - 2 - overlap(length)

    return [row + [FREE] * tokens_to_add(row) for row in rows]


def _parse_template(template: str) -> tuple[str, list[tuple[int, str]]]:
    """Returns the text before the first gap, and each gap's length with the text that follows it."""
    texts = [""]
    gaps: list[int] = []
    advice = "write {5} for a gap of five tokens, and {{ or }} for a brace"
    for brace, gap, stray, character in _PIECE.findall(template):
        if stray:
            raise UserError(f"the text to infill has a {stray} that marks no gap: {advice}")
        if gap:
            gaps.append(int(gap))
            texts.append("")
        texts[-1] += brace[:1] or character
    if not gaps:
        raise UserError(f"the text to infill has no gap: {advice}")
    return texts[0], list(zip(gaps, texts[1:], strict=True))
