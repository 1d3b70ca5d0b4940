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

# Half a character, which no text may hold. Put inside a special token that a turn spells, it keeps that text.
_BREAK = "\ud800"

Example = tuple[list[int], list[int]]


def encode_prompts(prompts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the tokens between a row's BOS and its response."""
    if tokenizer.chat_template is None:
        return [[*ids, tokenizer.eos] for ids in _plain(prompts, tokenizer)]
    renderer = tokenizer.chat_template.renderer()
    texts = [
        _as_rendered(each, renderer) or renderer.prompt(*_turns(each, "user", tokenizer)) for each in prompts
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


def _as_rendered(prompt: str, renderer: Renderer) -> str | None:
    """Returns a prompt that the user has already put through the template, with its last white space."""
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
    """A response ends at its first EOS, so any text after that would be lost."""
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
