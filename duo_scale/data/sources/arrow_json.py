"""Arrow's type for JSON, in which `datasets` stores whatever has no one type, such as the turns of a chat."""

import json
from typing import Any

from duo_scale.data.sources.records import RecordError


def holds_json(kind: Any) -> bool:
    """Says whether an Arrow type is JSON, or has JSON anywhere inside."""
    return _is_json(kind) or any(holds_json(kind.field(at).type) for at in range(kind.num_fields))


def with_json_decoded(value: Any, kind: Any) -> Any:
    """Decodes the strings that pyarrow gives for JSON, in a value of the Arrow type `kind`."""
    if value is None:
        return None
    if _is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise RecordError(f"{value!r:.40} has the type JSON, but is not. Write the data again.") from None
    if isinstance(value, dict):
        return {key: with_json_decoded(each, kind.field(key).type) for key, each in value.items()}
    if isinstance(value, list) and kind.num_fields:
        return [with_json_decoded(each, kind.field(0).type) for each in value]
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
