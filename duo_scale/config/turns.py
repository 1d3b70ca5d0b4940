"""A prompt or a response that is some turns of a chat, and its layout where there is no chat template."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

# A turn or a tool, as transformers' chat templates take it.
Message = dict[str, Any]
Tool = dict[str, Any]


class Turns(str):
    """Some turns of a chat.

    As a string, this is the turns in the plain layout. A chat template reads `messages` and `tools`.
    """

    messages: list[Message]
    tools: list[Tool]

    @classmethod
    def of(cls, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Self:
        turns = [with_calls_as_text(with_reasoning_as_text(message)) for message in messages]
        turns = with_tools_as_text(turns, tools)
        # A lone question has no label, so that --prompt asks a chat model as it was trained.
        if [turn["role"] for turn in turns] == ["user"]:
            return cls._with(turns[0]["content"], messages, tools)
        return cls._with("\n".join(f"{turn['role']}: {turn['content']}" for turn in turns), messages, tools)

    @classmethod
    def of_answer(cls, message: Message) -> Self:
        return cls._with(with_calls_as_text(with_reasoning_as_text(message))["content"], [message], ())

    @classmethod
    def _with(cls, text: str, messages: Sequence[Message], tools: Sequence[Tool]) -> Self:
        turns = cls(text)
        turns.messages = list(messages)
        turns.tools = list(tools)
        return turns


def as_prompt(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
    """Returns turns as a prompt. A user's lone question is a plain string, as in a column of prompts."""
    turns = Turns.of(messages, tools)
    is_plain = not tools and list(messages) in ([], [{"role": "user", "content": turns}])
    return str(turns) if is_plain else turns


def as_response(message: Message) -> str:
    """Returns a turn as a response, which is a plain string unless it has reasoning or tool calls."""
    return message["content"] if message.keys() == {"role", "content"} else Turns.of_answer(message)


def with_reasoning_as_text(message: Message) -> Message:
    """Moves a turn's reasoning to the start of its content, between <think> tags."""
    rest = dict(message)
    if reasoning := rest.pop("reasoning_content", None):
        rest["content"] = f"<think>\n{reasoning}\n</think>\n{rest['content']}"
    return rest


def with_calls_as_text(message: Message) -> Message:
    """Moves a turn's tool calls to the end of its content, between the tags of Hermes and Qwen."""
    rest = dict(message)
    calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in rest.pop("tool_calls", ())]
    rest["content"] = "\n".join(filter(None, [rest["content"], *calls]))
    return rest


def with_tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """Lists the tools at the end of the system turn."""
    if not tools:
        return messages
    listed = f"<tools>{_json([tool.get('function', tool) for tool in tools])}</tools>"
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n{listed}"}, *messages[1:]]
    return [{"role": "system", "content": listed}, *messages]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _from_json(value: Any, validate_text: ValidatorFunctionWrapHandler) -> str:
    if isinstance(value, dict) and value.keys() == {"text", "messages", "tools"}:
        return Turns._with(**value)
    return value if isinstance(value, Turns) else validate_text(value)


def _to_json(text: str) -> Any:
    if isinstance(text, Turns):
        return {"text": str(text), "messages": text.messages, "tools": text.tools}
    return text


# A string in a setting. If it is Turns, these reach the workers and the key of a result.
TextOrTurns = Annotated[str, WrapValidator(_from_json), PlainSerializer(_to_json)]


def edited(text: str, edit: Callable[[str], str], is_response: bool = False) -> str:
    """Applies `edit` to a plain string, or to the content of each turn."""
    if not isinstance(text, Turns):
        return edit(text)
    messages = [{**message, "content": edit(message["content"])} for message in text.messages]
    return Turns.of_answer(messages[0]) if is_response else Turns.of(messages, text.tools)
