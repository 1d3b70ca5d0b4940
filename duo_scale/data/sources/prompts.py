"""A file of prompts, read row by row so that each answer can be put beside its row."""

from collections.abc import Iterator

from duo_scale.config import limits
from duo_scale.config.source import PromptSource
from duo_scale.config.turns import edited
from duo_scale.data.sources.corpus import reader_for
from duo_scale.data.sources.errors import option
from duo_scale.data.sources.records import Fragment, PromptRow
from duo_scale.errors import UserError


def read_prompts(source: PromptSource) -> list[PromptRow]:
    """Returns every row, blank ones too."""
    if source.detokenizer or source.response_column is not None:
        raise UserError("--detokenizer and --response-column do not apply to prompts; leave them out")
    rows: list[PromptRow] = []
    characters = 0
    for row in _rows(source):
        rows.append(PromptRow(edited(row.prompt, str.strip), row.others) if source.strip else row)
        characters += len(row.prompt)
        if len(rows) > limits.MOST_SAMPLES or characters > limits.MOST_CHARACTERS_OF_PROMPTS:
            raise UserError(
                f"{source.url} is over the limit of {limits.MOST_SAMPLES:,} rows or "
                f"{limits.MOST_CHARACTERS_OF_PROMPTS:,} characters of prompts; answer it in parts"
            )
    if source.expected_records not in (None, len(rows)):
        raise UserError(f"{source.url} has {len(rows):,} rows, not the {source.expected_records:,} expected")
    if all(row.is_blank for row in rows):
        raise UserError(f"{source.url} holds no prompt")
    return rows


def _rows(source: PromptSource) -> Iterator[PromptRow]:
    for number, record in enumerate(reader_for(source).records(), 1):
        row = PromptRow(record, {}) if isinstance(record, str) else record
        if not isinstance(row, PromptRow):
            raise UserError(
                f"{source.url} holds token ids, where prompts are needed. Choose text with {option('column')}"
            )
        # A line comes in fragments only if it is longer than the limit.
        if isinstance(record, Fragment) or len(row.prompt) > limits.MOST_PROMPT_CHARACTERS:
            raise UserError(
                f"{source.url}, row {number}: the prompt is over the limit of "
                f"{limits.MOST_PROMPT_CHARACTERS:,} characters"
            )
        yield row
