"""Packing version 1, which only runs that were begun on its rows still use."""

from typing import ClassVar

from duo_scale.config.recipe import Data
from duo_scale.config.source import Source


class SourceV1(Source):
    packing_version: ClassVar[int] = 1


def packed_as_v1(data: Data) -> Data:
    """Returns the same data, to be read and divided as packing version 1 did."""

    def converted(sources: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(SourceV1.model_construct(**dict(source)) for source in sources)

    return data.model_copy(update={"train": converted(data.train), "validation": converted(data.validation)})
