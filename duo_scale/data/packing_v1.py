"""Packing version 1, which only runs that were begun on its rows still use."""

from collections.abc import Sequence
from typing import ClassVar

from duo_scale.config.recipe import Data
from duo_scale.config.source import Source


class SourceV1(Source):
    packing_version: ClassVar[int] = 1


def sources_as_v1(sources: Sequence[Source]) -> tuple[Source, ...]:
    return tuple(SourceV1.model_construct(**dict(source)) for source in sources)


def packed_as_v1(data: Data) -> Data:
    """Returns the same data, to be read and divided as packing version 1 did."""
    changes = {"train": sources_as_v1(data.train), "validation": sources_as_v1(data.validation)}
    return data.model_copy(update=changes)
