"""Packing version 1, which only runs that were begun on its rows still use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from duo_scale.config.recipe import Data
from duo_scale.config.source import Source
from duo_scale.data.examples import Example, encode_literally
from duo_scale.data.tokenizer import Tokenizer


class SourceV1(Source):
    """A source that is read by the rules of packing version 1."""

    packing_version: ClassVar[int] = 1


def sources_as_v1(sources: Sequence[Source]) -> tuple[Source, ...]:
    return tuple(SourceV1.model_construct(**dict(source)) for source in sources)


def tokenizer_as_v1(tokenizer: Tokenizer) -> Tokenizer:
    return replace(tokenizer, pad=None, chat_template=None)


def encode_examples_v1(pairs: list[tuple[str, str]], tokenizer: Tokenizer) -> list[Example]:
    """Encodes pairs as packing version 1 did: a BOS or EOS in the text is text, even at its ends."""
    encoded = encode_literally([text for pair in pairs for text in pair], tokenizer)
    return list(zip(encoded[::2], encoded[1::2], strict=True))


def packed_as_v1(data: Data) -> Data:
    """Returns the same data, to be read and divided as packing version 1 did."""
    changes = {"train": sources_as_v1(data.train), "validation": sources_as_v1(data.validation)}
    return data.model_copy(update=changes)
