"""Chats, as OpenAI's fine-tuning format, TRL, ShareGPT and LLaMA-Factory write them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from duo_scale.config.turns import Message, Tool, Turns, as_prompt
from duo_scale.data.sources.records import Chat, RecordError

# The columns in which data for KTO says whether an answer is desirable.
KTO_LABELS = ("label", "kto_tag")
# The columns that say more about a chat or a pair beside them.
CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions", "history", *KTO_LABELS)

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_FIRST_KEY_OF_TURN = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict | tuple) for turn in value)
        and bool(dict(value[0]).keys() & {"role", "from"})
    )


def decoded_chat(value: Any, is_expected: bool) -> Any:
    """Returns the chat that a string holds as JSON, as it must in a CSV file, or else the value itself."""
    if not isinstance(value, str) or not _LIST_OF_OBJECTS.match(value):
        return value
    try:
        decoded = json.loads(value)
    except (ValueError, RecursionError):
        if is_expected or _FIRST_KEY_OF_TURN.match(value):
            raise RecordError(f"{value!r:.40} is a chat, but not in JSON. Save it as JSON Lines.") from None
        return value
    has_content = is_chat(decoded) and decoded[0].keys() & {"content", "value", "parts"}
    return decoded if is_expected or has_content else value


def read_chat(
    context: list[Any], turns: list[Any], extras: Mapping[str, Any], heeds_weights: bool = True
) -> Chat:
    """Builds a chat. The assistant's `turns` are answers to learn, and `context` is part of the prompt."""
    history = _history(extras.get("history"))
    given = [*history, *context, *turns]
    messages = [_message(dict(turn)) for turn in given]
    first_of_context = len(history)
    answers = [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
        and place not in range(first_of_context, first_of_context + len(context))
        and (not heeds_weights or _is_learnt(dict(given[place])))
    ]
    if turns:
        _require_known_answerer([message["role"] for message in messages])
    system = _system_turn(extras)
    # A system turn of the chat's own may already say the same.
    if system and system not in messages[:1]:
        if messages[0]["role"] == "system":
            messages[0]["content"] = f"{system['content']}\n{messages[0]['content']}"
        else:
            messages.insert(0, system)
            answers = [place + 1 for place in answers]
    tools = _tools(extras.get("tools") or extras.get("functions"))
    return Chat(messages, tools, [] if _is_rejected(extras) else answers)


def chat_prompt(turns: list[Any], extras: Mapping[str, Any], is_written_as_chat: bool = False) -> str:
    """Returns a chat as a prompt. A last answer is left out, so that a file of examples can be answered."""
    chat = read_chat(turns, [], {name: extras[name] for name in extras.keys() - KTO_LABELS})
    messages = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
    # Even a lone question stays a chat, so that a model of both text and pairs answers it.
    if is_written_as_chat and messages:
        return Turns.of(messages, chat.tools)
    return as_prompt(messages, chat.tools)


def _require_known_answerer(roles: list[str]) -> None:
    """Refuses an unknown role that stands where an answer would. Elsewhere it is part of the prompt."""
    for before, role, after in zip([None, *roles[:-1]], roles, [*roles[1:], None], strict=True):
        answers_user = before == "user" and after in ("user", None)
        if role not in _ROLES and (answers_user or "assistant" not in roles):
            raise RecordError(
                f"the role {role!r:.40} is unknown. If it is the one to learn, rename it `assistant`."
            )


def _message(turn: dict[str, Any]) -> Message:
    """Converts a turn in any of the known formats to the message that chat templates take."""
    role = turn.get("role") or turn.get("from")
    content = next((turn[key] for key in ("content", "value", "parts") if turn.get(key) is not None), None)
    calls = turn.get("tool_calls") or turn.get("function_call")
    if not isinstance(role, str) or (content is None and not calls):
        raise RecordError("each turn of a chat needs a `role`, and text as its `content`.")
    role = role.strip().lower()
    if role == "function_call":
        calls = content
        content = None
    message: Message = {"role": _ROLES.get(role, role), "content": _content(content)}
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "a tool call")]
    if reasoning := turn.get("reasoning_content") or turn.get("thinking") or turn.get("reasoning"):
        message["reasoning_content"] = _content(reasoning)
    return message | {key: turn[key] for key in ("name", "tool_call_id") if isinstance(turn.get(key), str)}


def _content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RecordError("each turn of a chat needs a `role`, and text as its `content`.")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    fields = dict(part) if isinstance(part, dict | tuple) else {}
    kind = str(fields.get("type") or "text")
    text = fields.get("value") if fields.get("text") is None else fields["text"]
    if not kind.endswith("text") or not isinstance(text, str):
        raise RecordError(f"a turn has a part of the type {kind!r:.40} with no text. Remove it.")
    return text


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Normalises a tool call. OpenAI writes its arguments as a JSON string, and templates take an object."""
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError("a tool call needs the `name` of its function.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _decoded(arguments, "a tool call's `arguments`")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(value: Any) -> list[Tool]:
    tools = _objects(value, "`tools`") if value else []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _system_turn(extras: Mapping[str, Any]) -> Message | None:
    text = extras.get("system") or extras.get("system_prompt")
    if text and not isinstance(text, str | list):
        raise RecordError(
            f"`system` is {text!r:.40}, not text. If it is no system prompt, rename the column."
        )
    return {"role": "system", "content": _content(text)} if text else None


def _history(value: Any) -> list[Message]:
    """Returns the messages of LLaMA-Factory's `history`, which lists questions with their answers."""
    if not value:
        return []
    rounds = _decoded(value, "`history`") if isinstance(value, str) else value
    if not isinstance(rounds, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        raise RecordError("`history` is not a list of questions with their answers. Rename the column.")
    messages: list[Message] = []
    for question, answer in rounds:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _is_learnt(turn: dict[str, Any]) -> bool:
    """Returns whether a turn is to be learnt.

    OpenAI's key for that is `weight`, Axolotl's are `train` and `training`, and ms-swift's is `loss`.
    """
    if turn.get("weight") not in (None, 0, 1):
        raise RecordError(f"a turn has the `weight` {turn['weight']!r:.40}. Give 1 to learn it, or 0 not to.")
    return not any(turn.get(key) == 0 for key in ("weight", "train", "training", "loss"))


def _is_rejected(extras: Mapping[str, Any]) -> bool:
    """Returns whether a KTO label of false marks the answer as one not to learn."""
    for name in KTO_LABELS:
        verdict = str(extras.get(name)).strip().lower()
        if verdict in ("0", "0.0"):
            raise RecordError(
                f"`{name}` is 0, which may be a class or a verdict. Write false to leave the answer out, or "
                "rename the column to learn it."
            )
        if verdict == "false":
            return True
    return False


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads one object or a list of them, which may be given as a JSON string."""
    found = _decoded(value, what) if isinstance(value, str) else _without_nulls(value)
    objects = found if isinstance(found, list) else [found]
    if not all(isinstance(item, dict) for item in objects):
        raise RecordError(f"{what} must be an object or a list of objects, but is {value!r:.40}.")
    return objects


def _decoded(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RecordError(f"{what} must be JSON, but is {text!r:.40}. Mend it, or rename it.") from None


def _without_nulls(value: Any) -> Any:
    """Drops null keys. Arrow gives every object the keys of all the others in its column, set to null."""
    if isinstance(value, dict | tuple):
        return {key: _without_nulls(item) for key, item in dict(value).items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, str | int | float | None):
        # Arrow's JSON reader takes a string that looks like a date for one, and its spelling is then lost.
        raise RecordError(
            f"a tool or a call holds {value!s:.40} as a {type(value).__name__}, which JSON lacks. Give the "
            "JSON file itself, or store `tools` and `arguments` as strings of JSON."
        )
    return value
