"""The tokens that every sample must hold: a prompt, or a text with gaps."""

import re

from duo_scale.config import limits
from duo_scale.config.recipe import Sampling
from duo_scale.data.examples import encode_prompts
from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.registry.records import MethodTraits
from duo_scale.registry.run import Run
from duo_scale.sampling.base import FREE
from duo_scale.sampling.windows import overlap

# The space before a gap belongs to the gap's first token.
_PIECE = re.compile(r"(\{\{|\}\})| ?\{([1-9][0-9]{0,99})\}|([{}])|(.)", re.DOTALL)


def require_conditional(method: MethodTraits, data: Dataset) -> None:
    if data.has_pairs and method.process == "gaussian":
        raise UserError(
            f"{method.title} adds noise to every position, so it cannot take prompts and responses"
        )


def asks_as_pair(settings: Sampling, run: Run) -> bool:
    return settings.form == "pair" if settings.form else run.record.trained_on_pairs


def are_answers(settings: Sampling, run: Run) -> bool:
    """An answer leaves out its prompt, and ends at EOS."""
    return bool(settings.prompts or (settings.prompt and asks_as_pair(settings, run)))


def conditioning_rows(settings: Sampling, run: Run) -> list[list[int]]:
    """The start of each sample, with FREE in the gaps: BOS and the text, or nothing."""
    if run.record.method.is_causal and (settings.infill or settings.greedy_tail):
        raise UserError(
            "an autoregressive model can neither infill nor take a greedy tail; try a prompt or top-p"
        )
    _require_within_limits(settings, run.record.recipe.data.length)
    if not (settings.prompt or settings.prompts or settings.infill):
        return [[run.record.tokenizer.bos] if settings.new_tokens else []] * settings.count
    tokenizer, length = run.tokenizer(), run.record.recipe.data.length
    prompts = list(settings.prompts or [settings.prompt])
    if settings.infill:
        start, gaps = _pieces(settings.infill)
        rows = tokenizer.encode([tokenizer.without_bos_and_eos(start, at_end=False)])
        for gap, text in gaps:
            rows[0] += [FREE] * gap + (tokenizer.encode_continuation(text) if text else [])
    elif asks_as_pair(settings, run):
        rows = encode_prompts(prompts, tokenizer)
    else:
        rows = tokenizer.encode([tokenizer.without_bos_and_eos(each, at_end=False) for each in prompts])
    if asks_as_pair(settings, run):
        _require_room(rows, settings, length)
    _require_few_enough(settings.count * sum(map(len, rows)))
    return [[tokenizer.bos, *tokens] for tokens in rows for _ in range(settings.count)]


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
    gaps = sum(gap for gap, _ in _pieces(settings.infill)[1]) if settings.infill else 0
    if (drawn := gaps + (settings.new_tokens or 0)) > limits.MOST_NEW_TOKENS:
        raise UserError(f"{drawn:,} tokens to draw are over the limit of {limits.MOST_NEW_TOKENS:,} a sample")
    _require_few_enough(settings.rows * max(length, drawn))


def _require_few_enough(tokens: int) -> None:
    if tokens > limits.MOST_SAMPLED_TOKENS:
        raise UserError(
            f"the samples would hold {tokens:,} tokens, over the limit of {limits.MOST_SAMPLED_TOKENS:,}; "
            "draw them in parts, with other seeds or fewer prompts"
        )


def _fits(tokens: int, settings: Sampling, length: int) -> bool:
    """A prompt must leave a token to draw, besides the two that frame the row."""
    return tokens + (not settings.infill) <= length - 2


def _require_room(rows: list[list[int]], settings: Sampling, length: int) -> None:
    """A model of pairs has only seen a response in one row with its whole prompt."""
    for number, tokens in enumerate(rows, 1):
        if not _fits(len(tokens), settings, length):
            which = (
                f"prompt {number}, {settings.prompts[number - 1]!r:.40},"
                if settings.prompts
                else "the prompt"
            )
            raise UserError(
                f"{'the text to infill' if settings.infill else which} has {len(tokens)} tokens, "
                f"which leaves no room in a sample of length {length}; "
                f"use at most {length - 2 - (not settings.infill)}"
            )


def long_texts(rows: list[list[int]], settings: Sampling, run: Run) -> list[list[int]] | None:
    """Each sample's whole text with FREE in the gaps, or None if each is just one row."""
    length, new = run.record.recipe.data.length, settings.new_tokens
    if new is None and all(_fits(len(row) - 1, settings, length) for row in rows):
        return None

    def wanted(row: list[int]) -> int:
        left = length - 1 - len(row)
        if asks_as_pair(settings, run):
            return min(new or left, left)
        return new or (left if left > 0 else 0 if settings.infill else length - 2 - overlap(length))

    return [[*row, *[FREE] * wanted(row)] for row in rows]


def _pieces(template: str) -> tuple[str, list[tuple[int, str]]]:
    """The text before the first gap, and each gap's length with the text that follows it."""
    texts, gaps = [""], list[int]()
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
