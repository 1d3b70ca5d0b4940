"""Records as documents, in pieces that are small enough to tokenize."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from duo_scale.config.source import Source
from duo_scale.config.turns import Turns, as_prompt, as_response, edited
from duo_scale.data.sources.records import (
    LONGEST_WHOLE,
    MOST_ANSWERS,
    Chat,
    Document,
    EncodedPair,
    Fragment,
    Pair,
    Record,
    TokenRecord,
)
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.old_formats import packing_v1

_PIECE = LONGEST_WHOLE // 4
# No token reaches from the end of a word into the space after it.
_TO_LAST_WORD = re.compile(r".*[^\W_](?= )", re.DOTALL)


def documents_of(
    records: Iterable[Record], source: Source, tokenizer: Tokenizer | None
) -> Iterator[Document]:
    """Yields the documents of some records, long ones in pieces. Only token ids need the tokenizer."""

    def holds_ids(record: Record) -> bool:
        return isinstance(record, TokenRecord)

    for are_ids, group in itertools.groupby(records, holds_ids):
        if not are_ids:
            yield from _text_documents(cast(Iterator[str | Pair | Chat], group), source)
        elif tokenizer is None:
            raise UserError(
                f"{source.url} holds token ids, where text is needed. To train on ids, name the "
                "tokenizer that made them, and not bpe:N or chars"
            )
        else:
            yield from _id_documents(cast(Iterator[TokenRecord], group), source, tokenizer)


def _last_word_end(text: str, stop: int) -> int:
    """Returns where to cut the text, up to `stop`: after a word, if one ends in the second half."""
    found = _TO_LAST_WORD.match(text, stop // 2, stop + 1)
    return found.end() if found else stop


def _text_documents(records: Iterable[str | Pair | Chat], source: Source) -> Iterator[Document]:
    strip = source.strip
    rules = source.detokenizer
    # The part of the current document that has not been yielded yet.
    held = ""
    is_first = True
    for record in records:
        if isinstance(record, Chat):
            yield from _chat_documents(record, source)
            continue
        if isinstance(record, Turns):
            yield Document(edited(record, str.strip) if strip else record, rules)
            continue
        if isinstance(record, Pair):
            yield Document(Pair(record.prompt.strip(), record.response.strip()) if strip else record, rules)
            continue
        held += record
        if strip and is_first:
            held = held.lstrip()
        while len(held) > LONGEST_WHOLE and not rules:
            cut = _last_word_end(held, _PIECE)
            yield Document(held[:cut], None, is_first, is_last=False)
            held = held[cut:]
            is_first = False
        if not isinstance(record, Fragment):
            yield Document(held.rstrip() if strip else held, rules, is_first)
            held = ""
            is_first = True


def _chat_documents(chat: Chat, source: Source) -> Iterator[Document]:
    """Yields an example for each answer, with the turns before it as its prompt, or else one blank pair."""
    messages = chat.messages
    if source.strip:
        messages = [{**message, "content": message["content"].strip()} for message in messages]
    answers = [place for place in chat.answers if as_response(messages[place]).strip()]
    if not answers:
        yield Document(Pair("", ""))
    for place in answers:
        # Even a lone question stays a chat, so that a model of both text and pairs scores it as a pair.
        make_prompt = Turns.of if source.holds_items else as_prompt
        prompt = make_prompt(messages[:place], chat.tools)
        pair = Pair(prompt, as_response(messages[place]))
        yield Document(pair, source.detokenizer, place == answers[0], place == answers[-1])


def _id_documents(records: Iterable[TokenRecord], source: Source, tokenizer: Tokenizer) -> Iterator[Document]:
    """Yields documents without BOS, EOS or padding at their ends, so that they pack as their text would."""
    is_text = np.ones(tokenizer.size, bool)
    is_text[[tokenizer.bos, tokenizer.eos, tokenizer.padding]] = False
    # A tokenizer may pad with a token that is also text. An attention mask, if there is one, tells which.
    is_text_without_mask = is_text.copy()
    if tokenizer.pad is not None:
        is_text_without_mask[tokenizer.pad] = False

    def trimmed(values: np.ndarray, may_be_padded: bool = True) -> np.ndarray:
        inner = np.flatnonzero((is_text_without_mask if may_be_padded else is_text)[values])
        return values[inner[0] : inner[-1] + 1] if len(inner) else values[:0]

    # The ids of a flat file's current document that have not been yielded yet.
    held = np.empty(0, np.uint32)
    is_first = True
    for record in records:
        values = _checked(record, tokenizer)
        if record.offset is None:
            ended = [held] if len(held) else []
            held = held[:0]
        else:
            values = np.concatenate([held, values])
            *ended, held = np.split(values, _boundaries(values, source, tokenizer))
        for ids in ended:
            yield Document(trimmed(ids), None, is_first)
            is_first = True
        if record.offset is None:
            is_token = (is_text_without_mask if record.may_be_padded else is_text)[values]
            if record.is_learnt is None or record.is_learnt[is_token].all():
                yield Document(trimmed(values, record.may_be_padded), None, is_first)
            else:
                yield from _labelled_documents(values, record.is_learnt, is_token, record.place, tokenizer)
            is_first = True
        if len(held) > _PIECE:
            yield Document(trimmed(held[:-1]), None, is_first, is_last=False)
            held = held[-1:]
            is_first = False
    if len(held):
        yield Document(trimmed(held), None, is_first)


def _boundaries(values: np.ndarray, source: Source, tokenizer: Tokenizer) -> np.ndarray:
    """Returns where the documents of a flat file end: after an EOS, or before a BOS."""
    after_eos = np.flatnonzero(values == tokenizer.eos) + 1
    if tokenizer.bos == tokenizer.eos or packing_v1.splits_only_at_eos(source):
        return after_eos
    return np.union1d(after_eos, np.flatnonzero(values[1:] == tokenizer.bos) + 1)


def _labelled_documents(
    values: np.ndarray, is_learnt: np.ndarray, is_token: np.ndarray, place: str, tokenizer: Tokenizer
) -> Iterator[Document]:
    """Yields an example for each stretch of ids to learn, with the ids before it as its prompt."""
    first, last = np.flatnonzero(is_token)[[0, -1]]
    values = values[first : last + 1]
    is_answer = is_learnt[first : last + 1] & (values != tokenizer.eos)
    stretches = np.flatnonzero(np.diff(is_answer, prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(values) > LONGEST_WHOLE or len(stretches) > 2 * MOST_ANSWERS:
        raise UserError(
            f"{place}: ids with labels may be at most {LONGEST_WHOLE:,}, in {2 * MOST_ANSWERS:,} stretches "
            f"to learn, and these are {len(values):,} in {len(stretches):,}. Split the record."
        )

    def only_follows_eos(start: int, stop: int) -> bool:
        """Returns whether a stretch is only whitespace after an EOS, as ChatML's labels may include."""
        follows_eos = start > 0 and values[start - 1] == tokenizer.eos
        return bool(follows_eos) and tokenizer.decode(values[start:stop].tolist()).isspace()

    answers = [stretch for stretch in stretches if not only_follows_eos(*stretch)]
    if not answers:
        yield Document(Pair("", ""))
    for number, (start, stop) in enumerate(answers):
        # In the plain layout, the row adds the EOS that ends a prompt.
        has_ending = start > 0 and values[start - 1] == tokenizer.eos and tokenizer.chat_template is None
        pair = EncodedPair("", "", values[: start - 1 if has_ending else start], values[start:stop])
        yield Document(pair, None, number == 0, number == len(answers) - 1)


def _checked(record: TokenRecord, tokenizer: Tokenizer) -> np.ndarray:
    """Returns the record's ids, after checking that they are all in the vocabulary."""
    outside = np.flatnonzero((record.values < 0) | (record.values >= tokenizer.size))
    if len(outside):
        raise UserError(
            f"{record.place}, token {(record.offset or 0) + outside[0] + 1}: the id "
            f"{record.values[outside[0]]} is outside the vocabulary of {tokenizer.name}, whose ids go from 0 "
            f"to {tokenizer.size - 1}. Name the tokenizer that made these ids."
        )
    return record.values.astype(np.uint32)
