"""What a reader finds in a record, and what a corpus makes of it."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from duo_scale.config.turns import Message, Tool, Turns

# A longer document goes on in pieces. Tokenizing takes some 200 bytes for each character.
LONGEST_WHOLE = 2**20
# Each answer of a chat is tokenized with all the turns before it.
MOST_ANSWERS = 1000


class RecordError(Exception):
    """What is wrong with a record. The reader that catches it knows where the record is."""


class Fragment(str):
    """A part of a long line, which goes on in the next record."""


@dataclass(frozen=True)
class Pair:
    """One example. Where it comes from a chat, either string may be `Turns`."""

    prompt: str
    response: str

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


@dataclass(frozen=True)
class EncodedPair(Pair):
    """An example that was given as token ids, and has no text."""

    prompt_ids: np.ndarray
    response_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


@dataclass(frozen=True)
class Chat:
    """A conversation, with the tools that it may call."""

    messages: list[Message]
    tools: list[Tool]
    # The places of the messages that are to be learnt.
    answers: list[int]

    @functools.cached_property
    def text(self) -> str:
        return Turns.of(self.messages, self.tools)

    def __len__(self) -> int:
        return len(self.text)


class TokenRecord(NamedTuple):
    """Token ids that a source holds in place of text."""

    values: np.ndarray
    # Where they are in the source, for messages.
    place: str
    # For a stretch of a flat file, in which BOS or EOS separates documents, the number of ids before it.
    offset: int | None = None
    # Whether each id is to be learnt, if the record says so.
    is_learnt: np.ndarray | None = None
    # False where a mask has already said which ids are padding.
    may_be_padded: bool = True


@dataclass(frozen=True)
class PromptRow:
    """A prompt to answer, and the other columns of its row by name."""

    prompt: str
    others: dict[str, Any]

    @property
    def is_blank(self) -> bool:
        return not self.prompt.strip()


Record = str | Pair | Chat | TokenRecord | PromptRow


def require_within_limits(record: Record) -> None:
    """Refuses a huge example before it takes gigabytes, since it cannot be tokenized in pieces."""
    if isinstance(record, Pair | Chat) and len(record) > LONGEST_WHOLE:
        raise RecordError(
            f"the prompt and response have {len(record):,} characters, and the limit for a pair or a chat is "
            f"{LONGEST_WHOLE:,}. Shorten or remove it."
        )
    if isinstance(record, Chat) and len(record.answers) > MOST_ANSWERS:
        raise RecordError(
            f"the chat has {len(record.answers):,} answers, and the limit is {MOST_ANSWERS:,}. Split it."
        )


class Document(NamedTuple):
    """A document or a piece of one, and the de-tokeniser that is still to be applied to it.

    The examples of one chat are the pieces of one document, so that no split divides them.
    """

    text: str | Pair | np.ndarray
    detokenizer: str | None = None
    is_first: bool = True
    is_last: bool = True
