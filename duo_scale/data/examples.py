"""The tokens of prompts and responses: by the tokenizer's chat template or, with none, in the plain layout.

Training, sampling and scoring all come here, so that a model is asked as it was trained.
"""

import os
from collections.abc import Sequence
from typing import Any

from duo_scale.config.turns import Message, Tool, Turns
from duo_scale.data.chat_template import Renderer
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError

# A lone surrogate, which no valid text holds. Where a turn's text contains a special token, this is put
# inside it, so that it is encoded as ordinary text.
_BREAK = "\ud800"

Example = tuple[list[int], list[int]]


def encode_prompts(prompts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the tokens between a row's BOS and its response."""
    if tokenizer.chat_template is None:
        stripped = [tokenizer.without_bos_and_eos(prompt) for prompt in prompts]
        return [[*ids, tokenizer.eos] for ids in encode_literally(stripped, tokenizer)]
    renderer = tokenizer.chat_template.renderer()
    texts = [
        _as_rendered(prompt, renderer) or renderer.prompt(*_turns(prompt, "user", tokenizer))
        for prompt in prompts
    ]
    return [_without_bos(ids, tokenizer) for ids in _encode_rendered(texts, tokenizer)]


def encode_examples(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> list[Example]:
    """Returns the tokens of each prompt, without `prompt_ending`, and of its response, without EOS."""
    if tokenizer.chat_template is None:
        strip = tokenizer.without_bos_and_eos
        stripped = [(strip(prompt), strip(response)) for prompt, response in pairs]
        return encode_examples_literally(stripped, tokenizer)
    renderer = tokenizer.chat_template.renderer()
    rendered = [_rendered_example(*pair, renderer, tokenizer) for pair in pairs]
    prompts = _encode_rendered([prompt for prompt, _ in rendered], tokenizer)
    wholes = _encode_rendered([prompt + response for prompt, response in rendered], tokenizer)
    examples = []
    for prompt, whole, (_, text) in zip(prompts, wholes, rendered, strict=True):
        # A token may span the end of the prompt, which must keep the tokens that it has alone.
        if whole[: len(prompt)] == prompt:
            response = whole[len(prompt) :]
        else:
            response = _encode_continuation(text, tokenizer)
        end = [*response, tokenizer.eos].index(tokenizer.eos)
        examples.append((_without_bos(prompt, tokenizer), response[:end]))
    return examples


def prompt_ending(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that end a prompt: EOS, or none if a chat template ends it itself."""
    return [] if tokenizer.chat_template else [tokenizer.eos]


def decode_answer(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    """Returns the text of a response, without what a chat template puts around it."""
    text = tokenizer.decode(tokens)
    if tokenizer.chat_template is None:
        return text
    wrapping = tokenizer.chat_template.renderer().wrapping
    ending = wrapping.after_answer.partition(tokenizer.token(tokenizer.eos))[0]
    # Gemma's turns end with a token of their own, and Llama 2's with a space.
    text = text.partition(ending.rstrip())[0] if ending.strip() else text.removesuffix(ending)
    return text.removeprefix(wrapping.before_answer)


def encode_literally(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Encodes special tokens as ordinary text. Refuses a text that still gives an EOS, which would end it."""
    encoded = tokenizer.encode(texts, literal=True)
    for text, ids in zip(texts, encoded, strict=True):
        if tokenizer.eos in ids:
            raise UserError(f"{tokenizer.name} finds its EOS in {text!r:.60}, which would end it early")
    return encoded


def encode_examples_literally(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> list[Example]:
    """Encodes each prompt and each response by itself, with special tokens as ordinary text."""
    encoded = encode_literally([text for pair in pairs for text in pair], tokenizer)
    return list(zip(encoded[::2], encoded[1::2], strict=True))


def _as_rendered(prompt: str, renderer: Renderer) -> str | None:
    """Returns the prompt with the template's exact ending if the user has already rendered it, or None."""
    if isinstance(prompt, Turns):
        return None
    ending = renderer.wrapping.after_question
    if ending.strip() and prompt.rstrip().endswith(ending.rstrip()):
        return prompt.rstrip().removesuffix(ending.rstrip()) + ending
    if prompt.lstrip().startswith(renderer.openings):
        raise UserError(
            f"the prompt {prompt!r:.60} begins as the tokenizer's chat template does, but does not end with "
            f"its {ending!r}. End the prompt with that, or give the turns as a chat"
        )
    return None


def _require_one_rendered_answer(response: str, renderer: Renderer, tokenizer: Tokenizer) -> None:
    """Refuses a response that is a chat or has text after its first EOS, where that text would be lost."""
    eos = tokenizer.token(tokenizer.eos)
    rest = tokenizer.special_pattern.sub("", response.partition(eos)[2]).strip()
    if isinstance(response, Turns) or rest not in renderer.wrapping.after_answer:
        raise UserError(
            f"the response {response!r:.60} follows a prompt in the chat template's form, so it must be "
            f"text with nothing after its {eos}. Give the turns as a chat"
        )


def _rendered_example(
    prompt: str, response: str, renderer: Renderer, tokenizer: Tokenizer
) -> tuple[str, str]:
    """Returns the text of the prompt and of the response, as the chat template lays them out."""
    if rendered := _as_rendered(prompt, renderer):
        _require_one_rendered_answer(response, renderer, tokenizer)
        # The white space at the joint may have been given with either half, or with neither.
        joint = len(prompt.rstrip())
        rest = prompt[joint:] + response
        repeated = os.path.commonprefix([rendered[joint:], rest])  # noqa: RUF071 (These are no paths.)
        return rendered, rest.removeprefix(repeated)
    (answer,), _ = _turns(response, "assistant", tokenizer)
    return renderer.example(*_turns(prompt, "user", tokenizer), answer)


def _turns(text: str, role: str, tokenizer: Tokenizer) -> tuple[list[Message], list[Tool]]:
    """Returns the messages and tools of a chat. Plain text becomes one message with the given role."""
    messages = text.messages if isinstance(text, Turns) else [{"role": role, "content": text}]
    tools = text.tools if isinstance(text, Turns) else []
    messages = [
        {**message, "content": tokenizer.without_bos_and_eos(message["content"])} for message in messages
    ]
    return _escape_special_tokens(messages, tokenizer), _escape_special_tokens(tools, tokenizer)


def _escape_special_tokens(value: Any, tokenizer: Tokenizer) -> Any:
    """Puts `_BREAK` after the first character of every special token in a JSON value's strings."""
    if isinstance(value, dict):
        return {key: _escape_special_tokens(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_special_tokens(item, tokenizer) for item in value]
    if isinstance(value, str):
        return tokenizer.special_pattern.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
    return value


def _encode_rendered(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Encodes rendered chats piece by piece, so that no token spans a `_BREAK`."""
    parts = [text.partition(_BREAK) for text in texts]
    starts = tokenizer.encode([start for start, _, _ in parts])
    return [
        ids + _encode_continuation(rest, tokenizer) for ids, (_, _, rest) in zip(starts, parts, strict=True)
    ]


def _encode_continuation(text: str, tokenizer: Tokenizer) -> list[int]:
    pieces = filter(None, text.split(_BREAK))
    return [id for piece in pieces for id in tokenizer.encode_continuation(piece, may_start_word=True)]


def _without_bos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Drops the BOS that a template wrote, since packing begins every row with one anyway."""
    return ids[1:] if ids[:1] == [tokenizer.bos] else ids
