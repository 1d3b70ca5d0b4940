"""CSV and TSV. Every cell is text: nothing is read as a number or as missing."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice

from duo_scale.config.source import Source
from duo_scale.data.sources import dialects
from duo_scale.data.sources.columns import (
    Columns,
    choose_columns,
    loosely,
    numbered_columns,
    possible_columns,
    wanted_columns,
)
from duo_scale.data.sources.errors import MAX_CHARACTERS, listing, option, refusal, too_long
from duo_scale.data.sources.records import Record, RecordError

log = logging.getLogger(__name__)
# Preparing reads a file several times.
_warn_once = cache(log.warning)

_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_USUAL_NAMES = {"text", "id", "title", "label", "content", "body", "description", "sentence"}
_NO_HEADER = "`--no-header` (recipe key `header: false`)"


def read_table(lines: Iterator[str], name: str, source: Source, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_CHARACTERS)
    table = _Table(source, tabs)
    try:
        yield from table.records(lines, name)
    except RecordError as error:
        raise refusal(name, table.line, error) from None
    except csv.Error as error:
        raise refusal(name, table.line, _explain(error)) from None


class _Table:
    def __init__(self, source: Source, tabs: bool) -> None:
        self._source = source
        self._usual = "\t" if tabs else ","
        numbered = bool(source.columns) and all(map(str.isdecimal, source.columns))
        self._has_header = not numbered if source.header is None else source.header
        self._delimiter = source.delimiter or ""
        self._width = 0
        self.line = 1  # Where the current row starts.

    def records(self, lines: Iterator[str], name: str) -> Iterator[Record]:
        sample, lines = dialects.look_ahead(self._skip_preamble(lines))
        if title := self._title_lines(sample):
            self.line += title
            skipped = listing([line for line in sample[:title] if line.strip()])
            _warn_once("%s: taking line %d as the header, and skipping %s.", name, self.line, skipped)
            sample, lines = dialects.look_ahead(islice(lines, title, None))
        self._delimiter = self._delimiter or self._detect_delimiter(sample)
        padded = dialects.is_padded(sample, self._delimiter, self._has_header)
        may_be_unquoted = self._delimiter == "\t" and self._source.format != "csv"
        rows = self._tab_rows(lines, padded) if may_be_unquoted else self._quoted_rows(lines, padded)
        first = next((row for row in rows if "".join(row).strip()), None)
        if first is None:
            return
        width = self._width = len(first)
        columns = self._named(first, sample) if self._has_header else self._numbered(first)
        # Tables joined with `cat` repeat their header.
        header = first if self._has_header and width > 1 else None
        for row in rows if self._has_header else chain([first], rows):
            if len(row) == width:
                if row != header:
                    yield columns.record([row[at] for at in columns.positions], name, "line", self.line)
            elif "".join(row).strip():
                raise RecordError(self._ragged(len(row)))

    def _skip_preamble(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            if match := _EXCEL_SEPARATOR.fullmatch(line):
                self._delimiter = self._delimiter or match[1]
            elif line.strip():
                return chain([line], lines)
            self.line += 1
        return lines

    def _title_lines(self, sample: Sequence[str]) -> int:
        source = self._source
        if not self._has_header or any(map(str.isdecimal, source.columns)):
            return 0
        # With `--header` alone, a table of one column may have any name and hold the other delimiters.
        possible = self._usual if source.header and not source.columns else dialects.DELIMITERS
        found = (
            dialects.title_lines(sample, each, self._delimiter or possible)
            for each in possible_columns(source)
        )
        return next(filter(None, found), 0)

    def _detect_delimiter(self, sample: Sequence[str]) -> str:
        if self._has_header:
            return dialects.delimiter_of_header(sample, wanted_columns(self._source), self._usual)
        return dialects.delimiter_of_rows(sample, self._usual)

    def _quoted_rows(self, lines: Iterator[str], padded: bool) -> Iterator[list[str]]:
        reader, first_line = dialects.parse(lines, self._delimiter, skipinitialspace=padded), self.line
        for row in reader:
            yield row
            self.line = first_line + reader.line_num

    def _tab_rows(self, lines: Iterator[str], padded: bool) -> Iterator[list[str]]:
        """Both kinds of TSV agree up to the first quote, so that is where to tell them apart."""
        for line in lines:
            if '"' in line:
                break
            yield _split_at_tabs(line, padded)
            self.line += 1
        else:
            return
        sample, lines = dialects.look_ahead(chain([line], lines))
        sample = ["\t".join(_split_at_tabs(ahead, padded)) for ahead in sample]
        width = self._width or line.count("\t") + 1
        if dialects.quotes_are_text(sample, width, declared=self._source.format == "tsv"):
            for line in lines:
                yield _split_at_tabs(line, padded)
                self.line += 1
        else:
            yield from self._quoted_rows(lines, padded)

    def _named(self, header: list[str], sample: Sequence[str]) -> Columns:
        wanted = wanted_columns(self._source)
        if self._source.header and len(header) == 1 and not self._source.columns:
            return numbered_columns([0], self._source)
        try:
            return choose_columns(header, self._source, by_number=True)
        except RecordError as error:
            if loosely(wanted[0]) in map(loosely, header):
                raise
            for offset, line in enumerate(sample[1:20], 1):
                if loosely(wanted[0]) in map(loosely, re.split(r'[,;\t|"]', line)):
                    hint = f"If line {self.line + offset} is the header, delete the lines above it."
                    break
            else:
                hint = f"If the table has no header, pass {_NO_HEADER} and a column number."
            raise RecordError(f"{error} {hint}") from None

    def _numbered(self, first: list[str]) -> Columns:
        if self._source.header is None and _USUAL_NAMES & set(map(loosely, first)):
            raise RecordError(f"this may be a header or data. Say which: {option('header')} or {_NO_HEADER}.")
        columns = self._source.columns or ["1" if len(first) == 1 else ""]
        if not all(column.isdecimal() and 1 <= int(column) <= len(first) for column in columns):
            raise RecordError(
                f"without a header, {option('column')} must be a number from 1 to {len(first)}. "
                f"If the row has been split wrongly, set {option('delimiter')}."
            )
        return numbered_columns([int(column) - 1 for column in columns], self._source)

    def _ragged(self, width: int) -> str:
        return (
            f"this row has {width} field{'s' * (width != 1)} and the first has {self._width}. "
            f"Put quotes around text that holds {self._delimiter!r} or a line break, "
            f"or set {option('delimiter')}."
        )


def _split_at_tabs(line: str, padded: bool) -> list[str]:
    return (line.replace("\t ", "\t") if padded else line).split("\t") if line else []


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return too_long("a field", "Close its quote, or split it into smaller documents.")
    if "end of data" in str(error):
        return "a quote opened in this row is never closed. Close it, or copy the file again if it is cut."
    return (
        'a quote in this row is unclosed or out of place. Inside a quoted field write a quote as "", '
        f"and if the row has been split wrongly, set {option('delimiter')}."
    )
