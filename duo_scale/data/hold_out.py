"""Dividing a text into its training part and the part that is held out: the end of each of its files."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from duo_scale.data.sources import Document, Pair
from duo_scale.errors import UserError

# A file that is one document is divided only if it is this much of the text, and its end is worth scoring.
# Smaller ones are held out whole, so that no part of them is trained on.
_LARGE_SHARE = 0.01
_SHORTEST_END = 32


@dataclass
class FileSize:
    """How much text one file holds, and the number of the source that it belongs to."""

    source: int
    documents: int = 0
    # In characters or token ids. Pairs cannot be divided, and add nothing.
    size: int = 0


@dataclass(frozen=True)
class Cut:
    """Where a file's held-out end begins: after so many documents, or characters of its only document."""

    file: FileSize
    boundary: int
    is_within_document: bool = False

    def contributes_to(self, is_held_out: bool) -> bool:
        """Returns whether the file has any text on that side of the split."""
        if self.is_within_document:
            return True
        return self.boundary < self.file.documents if is_held_out else self.boundary > 0


def held_out_count(hold_out: float, total: int, unit: str) -> int:
    """Returns how many units to hold out. `hold_out` is a share if it is below 1, and otherwise a count."""
    count = math.ceil(hold_out * total) if hold_out < 1 else int(hold_out)
    if count >= total:
        raise UserError(
            f"holding out {count} of {total} {unit} leaves nothing to train on; "
            "give more text, a smaller data.hold_out, or data.validation"
        )
    return count


def cuts_at_the_end(files: Sequence[FileSize], hold_out: float) -> list[Cut]:
    """Holds out the end of the whole text."""
    total = sum(file.documents for file in files)
    if total == 1 and files[0].size and hold_out < 1:
        return [_cut_within(files[0], hold_out)]
    remaining = total - held_out_count(hold_out, total, "documents")
    cuts = []
    for file in files:
        cuts.append(Cut(file, min(remaining, file.documents)))
        remaining -= cuts[-1].boundary
    return cuts


def cuts_in_every_file(files: Sequence[FileSize], hold_out: float) -> list[Cut]:
    """Holds out the end of each file in proportion to its documents, to within one.

    What rounding leaves over is carried to the next file, so files that are too small to give a document
    each give one at even intervals.
    """
    if len(files) < 2:
        return cuts_at_the_end(files, hold_out)
    large = _LARGE_SHARE * sum(file.size for file in files)

    def is_divided(file: FileSize) -> bool:
        is_long = file.size >= large and hold_out * file.size >= _SHORTEST_END
        return hold_out < 1 and file.documents == 1 and is_long

    total = sum(file.documents for file in files if not is_divided(file))
    has_divided = any(map(is_divided, files))
    wanted = round(hold_out * total) if has_divided else held_out_count(hold_out, total, "documents")
    cuts = []
    seen = 0
    taken = 0
    for file in files:
        if is_divided(file):
            cuts.append(_cut_within(file, hold_out))
            continue
        seen += file.documents
        count = (wanted * seen + total // 2) // total - taken
        taken += count
        cuts.append(Cut(file, file.documents - count))
    return cuts


def _cut_within(file: FileSize, hold_out: float) -> Cut:
    return Cut(file, file.size - held_out_count(hold_out, file.size, "characters"), is_within_document=True)


def one_side(pieces: Iterator[Document], cuts: Sequence[Cut], is_held_out: bool) -> Iterator[Document]:
    """Yields the training or the held-out part of each file."""
    for cut in cuts:
        file_pieces = _take(pieces, cut.file.documents)
        divide = _within_document if cut.is_within_document else _by_documents
        yield from divide(file_pieces, cut.boundary, is_held_out)
        if is_held_out or cut is not cuts[-1]:
            _exhaust(file_pieces)
    if is_held_out:
        # Blank documents at the very end are still to be counted.
        _exhaust(pieces)


def _exhaust(pieces: Iterator[Document]) -> None:
    deque(pieces, maxlen=0)


def _take(pieces: Iterator[Document], documents: int) -> Iterator[Document]:
    """Yields the pieces of the next `documents` documents."""
    for piece in pieces:
        yield piece
        if piece.is_last:
            documents -= 1
        if not documents:
            return


def _by_documents(pieces: Iterable[Document], boundary: int, is_held_out: bool) -> Iterator[Document]:
    """Yields one side of a file that is divided after `boundary` documents."""
    number = 0
    for piece in pieces:
        if (number >= boundary) == is_held_out:
            yield piece
        if piece.is_last:
            number += 1
        if number >= boundary and not is_held_out:
            return


def _within_document(pieces: Iterable[Document], boundary: int, is_held_out: bool) -> Iterator[Document]:
    """Yields one side of a file whose only document is divided after `boundary` characters or token ids."""
    for piece in pieces:
        assert not isinstance(piece.text, Pair)
        size = len(piece.text)
        if is_held_out and boundary < size:
            yield piece._replace(text=piece.text[boundary:], is_first=True) if boundary >= 0 else piece
        elif not is_held_out:
            yield piece._replace(text=piece.text[:boundary], is_last=boundary <= size)
            if boundary <= size:
                return
        boundary -= size
