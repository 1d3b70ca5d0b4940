"""FASTA: a document is a sequence, without its header or its line breaks."""

import io
from collections.abc import Iterator

from duo_scale.data.sources.decoding import read_long_lines
from duo_scale.data.sources.errors import option, refusal
from duo_scale.data.sources.records import LONGEST_WHOLE, Fragment


def read_fasta(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[str]:
    """Yields each sequence. A long one, such as a chromosome, comes as Fragments, unlike in Biopython."""
    sequence: io.StringIO | None = None
    number = 0
    first = ""  # The first character of the current line.
    goes_on = False
    for piece in read_long_lines(stream, name, encoding):
        if not goes_on:
            number += 1
            first = piece[:1]
            if first == ">":
                if sequence is not None:
                    yield sequence.getvalue()
                sequence = io.StringIO()
        goes_on = isinstance(piece, Fragment)
        if first in (">", ";") or not piece.strip():
            continue
        if sequence is None:
            fix = f"For one sequence a line, pass {option('format', 'text')}."
            raise refusal(name, number, f"a FASTA file starts with a header, such as `>name`. {fix}")
        if ">" in piece:
            raise refusal(name, number, "a `>` stands inside a sequence. Start each header on a new line.")
        if sequence.tell() >= LONGEST_WHOLE:
            yield Fragment(sequence.getvalue())
            sequence = io.StringIO()
        sequence.write("".join(piece.split()))
    if sequence is not None:
        yield sequence.getvalue()
