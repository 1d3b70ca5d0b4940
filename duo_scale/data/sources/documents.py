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
    TokenIds,
)
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError

_PIECE = LONGEST_WHOLE // 4
# No token reaches from the end of a word into the space after it.
_TO_LAST_WORD = re.compile(r".*[^\W_](?= )", re.DOTALL)


def documents_of(
    records: Iterable[Record], source: Source, tokenizer: Tokenizer | None
) -> Iterator[Document]:
    def holds_ids(record: Record) -> bool:
        return isinstance(record, TokenIds)

    for are_ids, group in itertools.groupby(records, holds_ids):
        if not are_ids:
            yield from _of_text(cast(Iterator[str | Pair | Chat], group), source)
        elif tokenizer is None:
            raise UserError(
                f"{source.url} holds token ids, where text is needed. To train on ids, name the "
                "tokenizer that made them, and not bpe:N or chars"
            )
        else:
            yield from _of_ids(cast(Iterator[TokenIds], group), source, tokenizer)


def _last_word_end(text: str, stop: int) -> int:
    """A place up to `stop` at which the text can be cut: after a word, if one ends in the second half."""
    found = _TO_LAST_WORD.match(text, stop // 2, stop + 1)
    return found.end() if found else stop


def _of_text(records: Iterable[str | Pair | Chat], source: Source) -> Iterator[Document]:
    held, is_first, strip, rules = "", True, source.strip, source.detokenizer
    for record in records:
        if isinstance(record, Chat):
            yield from _of_chat(record, source)
            continue
        if isinstance(record, Turns):
            yield Document(edited(record, str.strip) if strip else record, rules)
            continue
        if isinstance(record, Pair):
            yield Document(Pair(record.prompt.strip(), record.response.strip()) if strip else record, rules)
            continue
        held = (held + record).lstrip() if strip and is_first else held + record
        while len(held) > LONGEST_WHOLE and not rules:
            cut = _last_word_end(held, _PIECE)
            yield Document(held[:cut], None, is_first, is_last=False)
            held, is_first = held[cut:], False
        if not isinstance(record, Fragment):
            yield Document(held.rstrip() if strip else held, rules, is_first)
            held, is_first = "", True


def _of_chat(chat: Chat, source: Source) -> Iterator[Document]:
    """Each answer is an example, with the turns before it as its prompt. A chat with none is blank."""
    messages = chat.messages
    if source.strip:
        messages = [{**message, "content": message["content"].strip()} for message in messages]
    answers = [place for place in chat.answers if as_response(messages[place]).strip()]
    if not answers:
        yield Document(Pair("", ""))
    for place in answers:
        # Even a lone question stays a chat, so that a model of both text and pairs scores it as a pair.
        prompt = (Turns.of if source.holds_items else as_prompt)(messages[:place], chat.tools)
        pair = Pair(prompt, as_response(messages[place]))
        yield Document(pair, source.detokenizer, place == answers[0], place == answers[-1])


def _of_ids(records: Iterable[TokenIds], source: Source, tokenizer: Tokenizer) -> Iterator[Document]:
    """BOS, EOS and padding are taken off the ends of a document, so that it packs as its text would."""
    is_text = np.ones(tokenizer.size, bool)
    is_text[[tokenizer.bos, tokenizer.eos, tokenizer.padding]] = False
    # A tokenizer may pad with a token that is also text, and then a mask knows better.
    is_text_without_mask = is_text.copy()
    if tokenizer.pad is not None:
        is_text_without_mask[tokenizer.pad] = False

    def trimmed(values: np.ndarray, may_be_padded: bool = True) -> np.ndarray:
        inner = np.flatnonzero((is_text_without_mask if may_be_padded else is_text)[values])
        return values[inner[0] : inner[-1] + 1] if len(inner) else values[:0]

    held, is_first = np.empty(0, np.uint32), True
    for record in records:
        values = _checked(record, tokenizer)
        if record.offset is None:
            ended, held = list(filter(len, [held])), held[:0]
        else:
            values = np.concatenate([held, values])
            *ended, held = np.split(values, _boundaries(values, source, tokenizer))
        for each in ended:
            yield Document(trimmed(each), None, is_first)
            is_first = True
        if record.offset is None:
            is_token = (is_text_without_mask if record.may_be_padded else is_text)[values]
            if record.is_learnt is None or record.is_learnt[is_token].all():
                yield Document(trimmed(values, record.may_be_padded), None, is_first)
            else:
                yield from _of_labels(values, record.is_learnt, is_token, record.place, tokenizer)
            is_first = True
        if len(held) > _PIECE:
            yield Document(trimmed(held[:-1]), None, is_first, is_last=False)
            held, is_first = held[-1:], False
    if len(held):
        yield Document(trimmed(held), None, is_first)


def _boundaries(values: np.ndarray, source: Source, tokenizer: Tokenizer) -> np.ndarray:
    """In a flat file a document ends after an EOS, or before a BOS."""
    after_eos = np.flatnonzero(values == tokenizer.eos) + 1
    if tokenizer.bos == tokenizer.eos or source.packing_version == 1:
        return after_eos
    return np.union1d(after_eos, np.flatnonzero(values[1:] == tokenizer.bos) + 1)


def _of_labels(
    values: np.ndarray, is_learnt: np.ndarray, is_token: np.ndarray, place: str, tokenizer: Tokenizer
) -> Iterator[Document]:
    """Each stretch of ids to learn is an example, with the ids before it as its prompt."""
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
        """ChatML has a line break after a turn's EOS, which its labels may include."""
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


def _checked(record: TokenIds, tokenizer: Tokenizer) -> np.ndarray:
    outside = np.flatnonzero((record.values < 0) | (record.values >= tokenizer.size))
    if len(outside):
        raise UserError(
            f"{record.place}, token {(record.offset or 0) + outside[0] + 1}: the id "
            f"{record.values[outside[0]]} is outside the vocabulary of {tokenizer.name}, whose ids go from 0 "
            f"to {tokenizer.size - 1}. Name the tokenizer that made these ids."
        )
    return record.values.astype(np.uint32)
