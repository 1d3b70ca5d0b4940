"""CSV and TSV, through `csv`. Every cell is text: nothing is read as a number or as missing."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from duo_scale.config.source import Source
from duo_scale.data.sources.columns import Columns, choose_columns, normalized_name, numbered_columns
from duo_scale.data.sources.errors import MAX_CHARACTERS, listing, option, refusal, too_long
from duo_scale.data.sources.records import Record, RecordError

DELIMITERS = ",;\t|"

_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_USUAL_NAMES = {"text", "id", "title", "label", "content", "body", "description", "sentence"}
_NO_HEADER = "`--no-header` (recipe key `header: false`)"
_NO_QUOTING = "`--no-quoting` (recipe key `quoting: false`)"
_IF_TITLE = f"If lines stand above the table, pass {option('skip_lines', 'N')}."
# The sniffer's time grows with the square of a line's length.
_SNIFFED_CHARACTERS = 4096


def read_table(lines: Iterator[str], name: str, source: Source, tabs: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_CHARACTERS)
    table = _TableReader(source, tabs)
    try:
        yield from table.records(lines, name)
    except RecordError as error:
        raise refusal(name, table.line, error) from None
    except csv.Error as error:
        raise refusal(name, table.line, _explain(error)) from None


class _TableReader:
    """Reads one table, and keeps track of the current line for messages."""

    def __init__(self, source: Source, tabs: bool) -> None:
        self._source = source
        self._is_numbered = bool(source.columns) and all(map(str.isdecimal, source.columns))
        self._has_header = not self._is_numbered if source.header is None else source.header
        self._delimiter = source.delimiter or ("\t" if tabs else None)
        self._tabs = tabs
        self.line = 1  # Where the current row starts.

    def records(self, lines: Iterator[str], name: str) -> Iterator[Record]:
        rows = self._rows(lines)
        first = next((row for row in rows if "".join(row).strip()), None)
        if first is None:
            return
        columns = self._named(first) if self._has_header else self._numbered(first)
        # Tables joined with `cat` repeat their header.
        header = first if self._has_header and len(first) > 1 else None
        for row in rows if self._has_header else chain([first], rows):
            if self._source.holds_prompts and len(first) == 1 and not row:
                # In a table of one column, an empty line is a row with an empty cell.
                row = [""]
            if len(row) == len(first):
                if row != header:
                    yield columns.record([row[at] for at in columns.positions], name, "line", self.line)
            elif "".join(row).strip():
                raise RecordError(self._ragged(len(row), len(first)))

    def _rows(self, lines: Iterator[str]) -> Iterator[list[str]]:
        opening = self._first_line(lines)
        self._delimiter, is_padded = self._sniff(opening)
        quoting = self._source.quoting
        # Half of the tools that write TSV never quote, and then a quote that starts a field is text.
        is_tsv = self._tabs and self._delimiter == "\t"
        if quoting is None and (not is_tsv or (self._has_header and opening.startswith('"'))):
            quoting = True
        reader = csv.reader(
            (line + "\n" for line in chain([opening], lines)),
            delimiter=self._delimiter,
            skipinitialspace=is_padded,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            strict=True,
        )
        first_line = self.line
        for row in reader:
            if quoting is None and any(cell.startswith('"') for cell in row):
                raise RecordError(
                    f"a field starts with a quote. Pass {option('quoting')} if quotes enclose fields, as "
                    f"pandas and Excel write them, or {_NO_QUOTING} if they are text."
                )
            yield row
            self.line = first_line + reader.line_num

    def _first_line(self, lines: Iterator[str]) -> str:
        for line in lines:
            if match := _EXCEL_SEPARATOR.fullmatch(line):
                self._delimiter = self._source.delimiter or match[1]
            elif self.line > self._source.skip_lines and line.strip():
                return line
            self.line += 1
        return ""

    def _sniff(self, line: str) -> tuple[str, bool]:
        """Returns the first row's delimiter, and whether a space follows each one, as in `id, text`."""
        unquoted = re.sub(r'"[^"]*"', '""', line)
        present = "".join(delimiter for delimiter in DELIMITERS if delimiter in unquoted)
        possible = self._delimiter or present or ","
        # A wrong guess would hide a column that has a name, but a number always finds one.
        if len(possible) > 1 and (self._is_numbered or not self._has_header):
            raise RecordError(
                f"each of {listing(possible)} could be the delimiter. Set {option('delimiter')}."
            )
        try:
            dialect = csv.Sniffer().sniff(unquoted[:_SNIFFED_CHARACTERS].rstrip(f"{possible} "), possible)
        except csv.Error:  # It finds no delimiter in a table of one column.
            return possible[0], False
        # In a row of data, such a space may be text, unless it stands before a quoted field.
        may_be_padded = dialect.delimiter != " " and (
            self._has_header or f'{dialect.delimiter} "' in unquoted
        )
        return dialect.delimiter, dialect.skipinitialspace and may_be_padded

    def _named(self, header: list[str]) -> Columns:
        if self._source.header and len(header) == 1 and not self._source.columns:
            return numbered_columns([0], self._source, width=1)
        try:
            return choose_columns(header, self._source, by_number=True)
        except RecordError as error:
            raise RecordError(
                f"{error} {_IF_TITLE} If it has no header, pass {_NO_HEADER} and a column number. "
                f"If the row has been split wrongly, set {option('delimiter')}."
            ) from None

    def _numbered(self, first: list[str]) -> Columns:
        if self._source.header is None and _USUAL_NAMES & set(map(normalized_name, first)):
            raise RecordError(f"this may be a header or data. Say which: {option('header')} or {_NO_HEADER}.")
        columns = self._source.columns or ["1" if len(first) == 1 else ""]
        if not all(column.isdecimal() and 1 <= int(column) <= len(first) for column in columns):
            raise RecordError(
                f"without a header, {option('column')} must be a number from 1 to {len(first)}. "
                f"If the row has been split wrongly, set {option('delimiter')}."
            )
        return numbered_columns([int(column) - 1 for column in columns], self._source, len(first))

    def _ragged(self, width: int, expected: int) -> str:
        """Returns the message for a row that has another number of fields than the first."""
        fields = "1 field" if width == 1 else f"{width} fields"
        return (
            f"this row has {fields} and the first has {expected}. Put quotes around text that holds "
            f"{self._delimiter!r} or a line break, or set {option('delimiter')}. {_IF_TITLE}"
        )


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return too_long("a field", "Close its quote, or split it into smaller documents.")
    if "end of data" in str(error):
        cause = "a quote opened in this row is never closed. Close it, or copy the file again if it is cut."
    else:
        cause = (
            'a quote in this row is unclosed or out of place. Inside a quoted field write a quote as "", '
            f"and if the row has been split wrongly, set {option('delimiter')}."
        )
    return f"{cause} If quotes are text, pass {_NO_QUOTING}. {_IF_TITLE}"
