"""Files, folders and globs."""

from collections.abc import Iterator
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.sources.decoding import decode, split_lines
from duo_scale.data.sources.locate import locate
from duo_scale.data.sources.plain import read_plain


class FileReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._files = locate(source.url)

    def identity(self) -> dict[str, Any]:
        return {"files": [file.stamp() for file in self._files]}

    def records(self) -> Iterator[str]:
        for file in self._files:
            with open(file.path, "rb") as stream:
                chunks = decode(stream, file.label, self._source.encoding)
                yield from read_plain(split_lines(chunks, file.label), file.label, self._source)

    def fraction_read(self) -> float:
        return 0.0

    def size(self) -> int | None:
        return None
