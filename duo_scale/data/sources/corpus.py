"""Several sources as one stream of documents."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from duo_scale.config.source import BUILTIN, HUB, MIXING_OPTIONS, Source
from duo_scale.data.sources.builtin import BuiltinReader
from duo_scale.data.sources.documents import documents_of
from duo_scale.data.sources.errors import option
from duo_scale.data.sources.files import FileReader
from duo_scale.data.sources.hub import HubReader
from duo_scale.data.sources.records import Document, EncodedPair, Pair, Record
from duo_scale.data.sources.saved import SPLITS, STATE
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError


class Reader(Protocol):
    """One kind of source."""

    def identity(self) -> dict[str, Any]:
        """Returns JSON that changes whenever the content could."""

    def records(self) -> Iterator[Record]:
        """Yields every record, blank ones included."""

    def fraction_read(self) -> float:
        """Returns how far `records` has come, from 0 to 1."""

    def size(self) -> int | None:
        """Returns the bytes to read, if they are known in advance."""


class Corpus:
    """The non-blank documents of some sources, in order. Each iteration streams them afresh."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._parts = [(source, reader_for(source)) for source in sources]
        sizes = [reader.size() for _, reader in self._parts]
        self._weights = [size or 1 for size in sizes] if None not in sizes else [1] * len(sizes)
        self._finished = 0
        self.blank = 0
        # Token ids can be read only once this is set.
        self.tokenizer: Tokenizer | None = None

    def signature(self) -> list[dict[str, Any]]:
        """Returns JSON that is cheap to compute, and changes whenever the documents could."""
        return [
            source.model_dump(mode="json", exclude={"url", *MIXING_OPTIONS}, exclude_defaults=True)
            | reader.identity()
            for source, reader in self._parts
        ]

    def __iter__(self) -> Iterator[Document]:
        self.blank = 0
        self._finished = 0
        for source, reader in self._parts:
            yield from self._documents(source, reader)
            self._finished += 1

    @property
    def source_number(self) -> int:
        """Returns the position of the source that the latest document came from."""
        return self._finished

    @property
    def current_file(self) -> tuple[int, int]:
        """Identifies the file that the latest document came from. A hub data set counts as one file."""
        _, reader = self._parts[self._finished]
        file_number = reader.file_number if isinstance(reader, FileReader) else 0
        return self._finished, file_number

    def fraction_read(self) -> float:
        """Estimates how far the latest iteration has come, from 0 to 1."""
        current = self._finished
        if current == len(self._parts):
            return 1.0
        partial = self._weights[current] * self._parts[current][1].fraction_read()
        return (sum(self._weights[:current]) + partial) / sum(self._weights)

    def _documents(self, source: Source, reader: Reader) -> Iterator[Document]:
        rows = 0
        for document in documents_of(reader.records(), source, self.tokenizer):
            if _is_blank(document):
                self.blank += 1
            else:
                yield document
            if document.is_last:
                rows += 1
            if rows == source.limit:
                break
        if source.expected_records not in (None, rows) and rows != source.limit:
            raise UserError(
                f"{source.url} has {rows:,} records, not the {source.expected_records:,} expected. "
                f"Check that it is the right data, or change {option('expected_records')}."
            )


def _is_blank(document: Document) -> bool:
    if isinstance(document.text, EncodedPair):
        return False
    text = document.text.response if isinstance(document.text, Pair) else document.text
    is_empty = not len(text) or (isinstance(text, str) and text.isspace())
    return is_empty and document.is_first and document.is_last


def reader_for(source: Source) -> Reader:
    """Returns the reader for a source. A folder from `save_to_disk` is read as files, even after `hub:`."""
    if source.url.startswith(BUILTIN):
        return BuiltinReader(source)
    if source.url.startswith(HUB):
        folder = os.path.expanduser(source.url.removeprefix(HUB))
        if not any(os.path.isfile(os.path.join(folder, name)) for name in (STATE, SPLITS)):
            return HubReader(source)
        source = source.model_copy(update={"url": folder})
    return FileReader(source)
