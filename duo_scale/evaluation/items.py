"""A prompt and a response as the rows that a model is scored on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from duo_scale.config.limits import MOST_PROMPT_CHARACTERS
from duo_scale.config.recipe import Form, FormChoice
from duo_scale.config.turns import TextOrTurns, Turns
from duo_scale.data.examples import encode_examples, prompt_ending
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import UserError
from duo_scale.sampling.windows import overlap

T = TypeVar("T")
# A prompt, which may be empty, and the responses to score after it.
Item = tuple[TextOrTurns, tuple[TextOrTurns, ...]]


class Grouping(NamedTuple):
    """Pairs of a prompt and a response, gathered into items."""

    items: list[Item]
    # For each pair that was given, the number of its item and of its response there.
    places: list[tuple[int, int]]

    def by_pair(self, values: Sequence[Sequence[T]]) -> list[T]:
        """Puts values that have the shape of the items into the order of the pairs."""
        return [values[item][response] for item, response in self.places]


def grouped(pairs: Sequence[tuple[str, str]], choice: FormChoice = "text") -> Grouping:
    """Gathers each prompt's choices that have one form. A text with no prompt is an item of its own."""
    groups: dict[tuple[str, bool, Form, str], tuple[int, dict[str, int]]] = {}
    places = []
    for number, (prompt, response) in enumerate(pairs, 1):
        if len(prompt) + len(response) > MOST_PROMPT_CHARACTERS:
            raise UserError(f"item {number} is over the limit of {MOST_PROMPT_CHARACTERS:,} characters")
        form = form_of((prompt, (response,)), choice)
        key = prompt, isinstance(prompt, Turns), form, "" if prompt else response
        item, responses = groups.setdefault(key, (len(groups), {}))
        places.append((item, responses.setdefault(response, len(responses))))
    return Grouping([(key[0], tuple(responses)) for key, (_, responses) in groups.items()], places)


def form_of(item: Item, choice: FormChoice) -> Form:
    """Returns the form in which to score an item.

    With `auto`, that is text if white space joins the prompt to a response and neither is a chat.
    """
    prompt, responses = item
    if not prompt:
        return "text"
    if choice != "auto":
        return choice
    is_chat = any(isinstance(part, Turns) for part in (prompt, *responses))
    is_joined = prompt.endswith(" ") or any(response[:1].isspace() for response in responses)
    return "text" if is_joined and not is_chat else "pair"


class ItemRow(NamedTuple):
    """One row to score. The response's tokens are scored, and those around them are given."""

    before: tuple[int, ...]
    response: tuple[int, ...]
    after: tuple[int, ...]
    # Decides the noise. One prompt's choices have the same.
    key: int

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.before + self.response + self.after


class ResponseRows(NamedTuple):
    """The rows on which one response is scored. A long response takes several."""

    rows: list[ItemRow]
    # The response's tokens, without padding.
    tokens: int
    # The prompt's first tokens, which did not fit.
    tokens_cut: int


@dataclass(frozen=True)
class Framing:
    """Lays out items as a model's training rows were. Choices see the same part of a prompt that is cut."""

    tokenizer: Tokenizer
    length: int
    is_left_to_right: bool
    form: FormChoice
    # A left-to-right model's response is padded to the end of its last block.
    block: int = 1

    def __call__(self, item: Item) -> list[ResponseRows]:
        prompt, responses = item
        lay_out = self._as_pairs if form_of(item, self.form) == "pair" else self._as_text
        return list(lay_out(prompt, responses))

    def grouped_as_trained(self, pairs: Sequence[tuple[str, str]]) -> Grouping:
        """Groups the pairs, after removing a BOS or EOS that is written in their text, as training does.

        That is done here, and not in the layout, because the items are part of a result's key.
        """
        return grouped([self._without_bos_and_eos(*pair) for pair in pairs], self.form)

    def _without_bos_and_eos(self, prompt: str, response: str) -> tuple[str, str]:
        without = self.tokenizer.without_bos_and_eos
        if form_of((prompt, (response,)), self.form) == "text":
            prompt = without(prompt, at_end=False)
            return prompt, without(response, at_start=not prompt)
        # A pair's layout takes them off too, so they stay where a template or the choice of form reads them.
        is_still_pair = form_of((without(prompt), (without(response),)), self.form) == "pair"
        if is_still_pair and self.tokenizer.chat_template is None:
            return without(prompt), without(response)
        return prompt, response

    def needed_length(self, item: Item) -> int:
        """Returns the row length that would hold the whole prompt, or the present one if that does."""
        cut = [layout for layout in self(item) if layout.tokens_cut]
        if not cut:
            return self.length
        if form_of(item, self.form) == "pair":
            return self.length + cut[0].tokens_cut
        return max(layout.tokens_cut + len(layout.rows[0].before) + layout.tokens + 1 for layout in cut)

    def _as_pairs(self, prompt: str, responses: Sequence[str]) -> Iterator[ResponseRows]:
        bos = self.tokenizer.bos
        eos = self.tokenizer.eos
        examples = encode_examples([(prompt, response) for response in responses], self.tokenizer)
        asked = examples[0][0]
        answers = [answer for _, answer in examples]
        # Three places go to BOS, the end of the prompt and EOS.
        room = self.length - 3 - max(map(len, answers))
        if room < 1:
            raise UserError(
                f"a response to {prompt!r:.40} leaves its prompt no room in a row of {self.length}"
            )
        before = bos, *asked[-room:], *prompt_ending(self.tokenizer)
        for answer in answers:
            used = len(before) + len(answer)
            end = used + self.block - used % self.block if self.is_left_to_right else self.length
            ending = [eos] * (min(end, self.length) - used)
            yield ResponseRows(
                [ItemRow(before, (*answer, *ending), (), derive_seed(prompt))],
                len(answer) + 1,
                max(0, len(asked) - room),
            )

    def _as_text(self, prompt: str, responses: Sequence[str]) -> Iterator[ResponseRows]:
        # A space belongs to the token after it, and a token that spans the joint to the response.
        asked, *wholes = self.tokenizer.encode(
            [prompt.rstrip(), *(prompt + response for response in responses)], literal=True
        )
        longest = max(map(len, wholes))
        for whole in wholes:
            start = _common_prefix_length(asked, whole)
            rows = list(self._chain(whole, start, longest, prompt or responses[0]))
            tokens_cut = start + 1 - len(rows[0].before) if rows else 0
            yield ResponseRows(rows, len(whole) - start, tokens_cut)

    def _chain(self, text: list[int], start: int, longest: int, noise_text: str) -> Iterator[ItemRow]:
        """Yields the rows that score `text` from `start` on, in parts that are each given the text before.

        A row is no longer than its text, and ends in EOS: a network expects that in a row's last place.
        """
        room = self.length - 2
        ending = () if self.is_left_to_right else (self.tokenizer.eos,)
        key = derive_seed(noise_text)
        while start < len(text):
            stop = start + max(room - overlap(self.length), room - start)
            context = text[max(0, min(stop, longest) - room) : start]
            yield ItemRow((self.tokenizer.bos, *context), tuple(text[start:stop]), ending, key)
            start = stop
            key = derive_seed(key)


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))
