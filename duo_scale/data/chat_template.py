"""A tokenizer's chat template, which transformers renders."""

import functools
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

import tokenizers

from duo_scale.config.turns import (
    Message,
    Tool,
    with_calls_as_text,
    with_reasoning_as_text,
    with_tools_as_text,
)
from duo_scale.errors import UserError, first_line
from duo_scale.storage.records import Part, digest

# Some templates write today's date, which would give other rows every day. This is Llama 3's default.
_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE = "Probe0451"
_QUESTION = {"role": "user", "content": "Question"}


class ChatTemplate(Part):
    """A chat template as it is stored with its tokenizer."""

    # Jinja sources by name: `default`, and in a few tokenizers `tool_use`.
    sources: dict[str, str]
    # The variables that a template may use, such as `eos_token`.
    special_tokens: dict[str, str]

    @classmethod
    def of(cls, loaded: Any) -> Self | None:
        """Returns the template of one of transformers' tokenizers, if it has one."""
        if not loaded.chat_template:
            return None
        named = loaded.chat_template
        sources = named if isinstance(named, dict) else {"default": named}
        return cls(
            sources={name: _TODAY.sub(_fixed_date, source) for name, source in sources.items()},
            special_tokens={
                name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)
            },
        )

    @property
    def fingerprint(self) -> str:
        return digest(self.model_dump())

    def renderer(self) -> "Renderer":
        return _renderer(self.model_dump_json())


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(_DATE.strftime(call[2]))


@functools.lru_cache(maxsize=4)
def _renderer(template: str) -> "Renderer":
    return Renderer(ChatTemplate.model_validate_json(template))


class Wrapping(NamedTuple):
    """What a template writes around the text of a lone question and its answer."""

    after_question: str
    before_answer: str
    after_answer: str


class Renderer:
    """Renders chats. What the template has no place for, such as tools, it writes into a turn's text."""

    def __init__(self, template: ChatTemplate) -> None:
        from transformers import PreTrainedTokenizerFast

        # Only text is rendered here, so no vocabulary is needed.
        self._transformers = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), **template.special_tokens
        )
        self._transformers.chat_template = template.sources
        function = {
            "name": _PROBE,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {}},
        }
        call = {"id": "call00001", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        caller = {"role": "assistant", "content": "", "tool_calls": [call]}
        thinker = {"role": "assistant", "content": "Answer", "reasoning_content": _PROBE}
        self._shows_tools = _PROBE in self._try_render(
            [_QUESTION], [{"type": "function", "function": function}]
        )
        self._shows_calls = _PROBE in self._try_render([_QUESTION, caller])
        self._shows_reasoning = _PROBE in self._try_render([_QUESTION, thinker])
        # Many templates write a turn's text or its calls, and not both.
        self._shows_text_with_calls = "Answer" in self._try_render(
            [_QUESTION, {**caller, "content": "Answer"}]
        )
        self._bos = template.special_tokens.get("bos_token", "")
        self._checked_roles: set[tuple[str, ...]] = set()

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """Renders a chat up to where the assistant's answer would begin."""
        return self._rendered(messages, tools, add_generation_prompt=True)

    def example(self, messages: Sequence[Message], tools: Sequence[Tool], answer: Message) -> tuple[str, str]:
        """Returns the prompt, and what the answer adds to it."""
        prompt = self.prompt(messages, tools)
        whole = self._rendered([*messages, answer], tools, add_generation_prompt=False)
        if not whole.startswith(prompt):
            raise UserError(
                f"the tokenizer's chat template ends a prompt with {prompt[-60:]!r}, but writes that prompt "
                "otherwise once it has an answer, so a model would not be asked as it was trained. Save the "
                "tokenizer with another `chat_template`, or with none"
            )
        return prompt, whole[len(prompt) :]

    @functools.cached_property
    def wrapping(self) -> Wrapping:
        question = {"role": "user", "content": _PROBE}
        prompt, response = self.example([question], (), {"role": "assistant", "content": _PROBE})
        after_question = prompt.partition(_PROBE)[2]
        before_answer, _, after_answer = response.partition(_PROBE)
        return Wrapping(after_question, before_answer, after_answer)

    @functools.cached_property
    def openings(self) -> tuple[str, ...]:
        """Returns the markers that may begin a rendered chat, with or without BOS. A word is not one."""
        chats = [{"role": "user", "content": _PROBE}], [{"role": "system", "content": _PROBE}, _QUESTION]
        starts = [self._try_render(chat).partition(_PROBE)[0].strip() for chat in chats]
        starts += [start.removeprefix(self._bos).strip() for start in starts]
        lines = [start.partition("\n")[0] for start in starts]
        return tuple(line for line in lines if line not in ("", self._bos) and not line[0].isalnum())

    def _rendered(
        self, messages: Sequence[Message], tools: Sequence[Tool], add_generation_prompt: bool
    ) -> str:
        turns = [self._adapted(message) for message in messages]
        if not self._shows_tools:
            turns = with_tools_as_text(turns, tools)
            tools = ()
        self._require_every_role(tuple(turn["role"] for turn in turns))
        try:
            return self._apply(turns, tools, add_generation_prompt)
        # A template is a program, and may raise anything.
        except Exception as error:
            raise UserError(
                f"the tokenizer's chat template refuses the chat with {turns[-1]['content']!r:.60}: "
                f"{first_line(error)}"
            ) from None

    def _adapted(self, message: Message) -> Message:
        """Moves into the message's text whatever the template would otherwise drop."""
        if not self._shows_reasoning:
            message = with_reasoning_as_text(message)
        if not self._shows_calls or (message["content"] and not self._shows_text_with_calls):
            message = with_calls_as_text(message)
        return message

    def _require_every_role(self, roles: tuple[str, ...]) -> None:
        """Refuses a chat with a role that the template does not know, and would silently skip."""
        if roles in self._checked_roles:
            return
        probes = [{"role": role, "content": f"{_PROBE}-{place}."} for place, role in enumerate(roles)]
        rendered = self._try_render(probes)
        for probe in probes:
            if rendered and probe["content"] not in rendered:
                raise UserError(
                    f"the tokenizer's chat template leaves out a turn of {probe['role']!r:.40}. Give that "
                    "turn another role, or save the tokenizer with another `chat_template`"
                )
        self._checked_roles.add(roles)

    def _try_render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Renders a chat, or returns an empty string if the template refuses it."""
        try:
            return self._apply(messages, tools, add_generation_prompt=False)
        except Exception:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], add_generation_prompt: bool) -> str:
        rendered = self._transformers.apply_chat_template(
            list(messages), list(tools) or None, add_generation_prompt=add_generation_prompt, tokenize=False
        )
        return str(rendered)
