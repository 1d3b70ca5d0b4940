"""The tokens of prompts and responses: by the tokenizer's chat template or, with none, in the plain layout.

Training, sampling and scoring all come here, so that a model is asked as it was trained.
"""

from collections.abc import Sequence
from typing import Any

from duo_scale.config.turns import Message, Tool, Turns
from duo_scale.data.chat_template import Renderer
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError

# Half a character, which no text may hold. Put inside a special token that a turn spells, it keeps that text.
_BREAK = "\ud800"

Example = tuple[list[int], list[int]]


def encode_prompts(prompts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the tokens between a row's BOS and its response."""
    if tokenizer.chat_template is None:
        return [[*ids, tokenizer.eos] for ids in _plain(prompts, tokenizer)]
    renderer = tokenizer.chat_template.renderer()
    texts = [
        each if _is_rendered(each, renderer) else renderer.prompt(*_turns(each, "user", tokenizer))
        for each in prompts
    ]
    return [_without_bos(ids, tokenizer) for ids in _encode_rendered(texts, tokenizer)]


def encode_examples(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> list[Example]:
    """Returns the tokens of each prompt, without `prompt_ending`, and of its response, without EOS."""
    if tokenizer.chat_template is None:
        encoded = _plain([text for pair in pairs for text in pair], tokenizer)
        return list(zip(encoded[::2], encoded[1::2], strict=True))
    renderer = tokenizer.chat_template.renderer()
    rendered = [_rendered_example(*pair, renderer, tokenizer) for pair in pairs]
    prompts = _encode_rendered([prompt for prompt, _ in rendered], tokenizer)
    wholes = _encode_rendered([prompt + response for prompt, response in rendered], tokenizer)
    examples = []
    for prompt, whole, (_, text) in zip(prompts, wholes, rendered, strict=True):
        # A token may span the joint, and the prompt must have the tokens that it has alone.
        response = whole[len(prompt) :] if whole[: len(prompt)] == prompt else _following(text, tokenizer)
        end = [*response, tokenizer.eos].index(tokenizer.eos)
        examples.append((_without_bos(prompt, tokenizer), response[:end]))
    return examples


def prompt_ending(tokenizer: Tokenizer) -> list[int]:
    """A chat template ends a prompt itself."""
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
    """In the plain layout an EOS ends a prompt or a response, so none may hold one."""
    encoded = tokenizer.encode(texts, literal=True)
    for text, ids in zip(texts, encoded, strict=True):
        if tokenizer.eos in ids:
            raise UserError(f"{tokenizer.name} finds its EOS in {text!r:.60}, which would end it early")
    return encoded


def _plain(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    return encode_literally([tokenizer.without_bos_and_eos(text) for text in texts], tokenizer)


def _is_rendered(prompt: str, renderer: Renderer) -> bool:
    """Says whether the user has already put a prompt through the template."""
    ending = renderer.wrapping.after_question
    return not isinstance(prompt, Turns) and bool(ending.strip()) and prompt.endswith(ending)


def _rendered_example(
    prompt: str, response: str, renderer: Renderer, tokenizer: Tokenizer
) -> tuple[str, str]:
    if _is_rendered(prompt, renderer) and not isinstance(response, Turns):
        # The response is then in the template's form too.
        return prompt, response
    (answer,), _ = _turns(response, "assistant", tokenizer)
    return renderer.example(*_turns(prompt, "user", tokenizer), answer)


def _turns(text: str, role: str, tokenizer: Tokenizer) -> tuple[list[Message], list[Tool]]:
    messages = text.messages if isinstance(text, Turns) else [{"role": role, "content": text}]
    tools = text.tools if isinstance(text, Turns) else []
    messages = [{**each, "content": tokenizer.without_bos_and_eos(each["content"])} for each in messages]
    return _kept_as_text(messages, tokenizer), _kept_as_text(tools, tokenizer)


def _kept_as_text(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, dict):
        return {key: _kept_as_text(each, tokenizer) for key, each in value.items()}
    if isinstance(value, list):
        return [_kept_as_text(each, tokenizer) for each in value]
    if isinstance(value, str):
        return tokenizer.special_pattern.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
    return value


def _encode_rendered(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    parts = [text.partition(_BREAK) for text in texts]
    starts = tokenizer.encode([start for start, _, _ in parts])
    return [ids + _following(rest, tokenizer) for ids, (_, _, rest) in zip(starts, parts, strict=True)]


def _following(text: str, tokenizer: Tokenizer) -> list[int]:
    pieces = filter(None, text.split(_BREAK))
    return [id for piece in pieces for id in tokenizer.encode_continuation(piece, may_start_word=True)]


def _without_bos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Every row begins with BOS, whether the template writes one or not."""
    return ids[1:] if ids[:1] == [tokenizer.bos] else ids
