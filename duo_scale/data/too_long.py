"""Refusing to lose many examples because they do not fit a row."""

import math
from collections.abc import Sequence

import numpy as np

from duo_scale.data.encoding import Encoder, Pool, encode_in_order
from duo_scale.data.shards import Dataset
from duo_scale.data.sources import Corpus, Document
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError

# BOS, the EOS after the prompt, and the one after the response.
_FRAMING = 3


class _Measurer(Encoder):
    """Returns the length of each example in place of its tokens."""

    def __call__(self, documents: list[Document]) -> np.ndarray:
        return np.array([len(prompt) + len(response) for prompt, response in self._examples(documents)])


def needed_length(corpus: Corpus, tokenizer: Tokenizer, length: int, pool: Pool) -> int:
    """Returns the length of the rows that all of its examples would fit. It takes a pass over the text."""
    corpus.tokenizer = tokenizer
    batches = encode_in_order(corpus, _Measurer(tokenizer, True, length), pool)
    return _FRAMING + max(int(sizes.max(initial=0)) for _, sizes in batches)


def share_to_allow(lost: int, total: int) -> float:
    """Returns the share of examples that is lost, rounded up to a whole percent."""
    return math.ceil(100 * lost / total) / 100


def require_few_too_long(
    sets: Sequence[tuple[Dataset, Corpus | None]], allowed: float, option: str, pool: Pool
) -> None:
    """Refuses data sets that lose more than the `allowed` share of their examples.

    Each data set comes with its text, unless the user prepared it. `option` is what sets `allowed`.
    """
    losing = [(data, corpus) for data, corpus in sets if data.manifest.too_long]
    if not losing:
        return
    manifests = [data.manifest for data, _ in losing]
    worst = max(manifests, key=lambda manifest: manifest.too_long / manifest.documents)
    if worst.too_long / worst.documents <= allowed:
        return
    # The two sides of a split have one text.
    texts = {corpus: data for data, corpus in losing if corpus}
    if all(corpus for _, corpus in losing):
        needed = max(needed_length(text, data.tokenizer(), data.length, pool) for text, data in texts.items())
        remedy = f"A data.length of {needed} would keep them all"
    else:
        remedy = "Rows that are prepared with a greater data.length would keep them"
    raise UserError(
        f"{worst.too_long:,} of {worst.documents:,} examples from {', '.join(worst.sources)} are too long "
        f"for a row of {worst.length} tokens, and at most {100 * allowed:g}% may be left out. {remedy}. "
        f"To go on without them, add {option}{share_to_allow(worst.too_long, worst.documents):g}"
    )
