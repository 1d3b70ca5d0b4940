"""What a record meant in packing version 1, which only runs that were begun on its rows still use.

It read one choice of columns and none beside them, and of a chat only the last answer.
"""

from collections.abc import Sequence
from typing import Any

from duo_scale.data.sources.records import Pair, RecordError

_ROLES = {"human": "user", "gpt": "assistant"}


def last_answer(messages: Sequence[Any]) -> Pair:
    """Returns a chat's last answer as the response, with all earlier turns as its prompt."""
    *earlier, (role, response) = map(_turn, messages)
    if role != "assistant":
        raise RecordError(f"the chat ends with a turn of {role!r}, so it has no response. Remove it.")
    if [role for role, _ in earlier] == ["user"]:
        return Pair(earlier[0][1], response)
    return Pair("\n".join(f"{role}: {content}" for role, content in earlier), response)


def _turn(message: Any) -> tuple[str, str]:
    fields = dict(message)
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):
        parts = [dict(part).get("text") if isinstance(part, dict | tuple) else None for part in content]
        content = "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str):
        raise RecordError("each turn of a chat needs a `role`, and text as its `content`.")
    role = role.strip().lower()
    return _ROLES.get(role, role), content
