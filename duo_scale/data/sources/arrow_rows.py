"""The rows of Arrow batches as records, for Parquet files, Arrow files and hub data sets alike.

`datasets` stores whatever has no one type, such as the turns of a chat, in Arrow's type for JSON. Such values
are decoded here.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.sources.columns import Columns
from duo_scale.data.sources.errors import refusal
from duo_scale.data.sources.records import Record, RecordError
from duo_scale.old_formats import packing_v1


def read_batches(
    batches: Iterable[Any], names: Sequence[str], columns: Columns, name: str
) -> Iterator[Record]:
    """Yields a record for each row of some Arrow batches. `columns` were chosen among `names`."""
    row = 1
    try:
        for batch in batches:
            arrays = [batch.column(names[at]) for at in columns.positions]
            for values in zip(*(_values(array, columns.source) for array in arrays), strict=True):
                yield columns.record(values, name, "row", row)
                row += 1
    except RecordError as error:
        raise refusal(name, row, error, unit="row") from None
    except UnicodeDecodeError:
        cause = "the text is not valid UTF-8. Write the data again."
        raise refusal(name, row, cause, unit="row") from None


def _values(array: Any, source: Source) -> Iterable[Any]:
    if _holds_json(array.type) and not packing_v1.takes_json_for_text(source):
        return (_with_json_decoded(value.as_py(), array.type) for value in array)
    try:
        return array.to_pylist()
    except UnicodeDecodeError:  # Go one by one, so that the error comes at its own row.
        return (value.as_py() for value in array)


def _holds_json(kind: Any) -> bool:
    """Says whether an Arrow type is JSON, or has JSON anywhere inside."""
    return _is_json(kind) or any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """Decodes the strings that pyarrow gives for JSON, in a value of the Arrow type `kind`."""
    if value is None:
        return None
    if _is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise RecordError(f"{value!r:.40} has the type JSON, but is not. Write the data again.") from None
    if isinstance(value, dict):
        return {key: _with_json_decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and kind.num_fields:
        return [_with_json_decoded(item, kind.field(0).type) for item in value]
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
