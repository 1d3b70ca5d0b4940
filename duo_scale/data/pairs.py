"""Rows that hold one example each: BOS, the prompt, EOS, the response, and EOS to the end of the row.

A response holds no EOS, so the last one before it ends the prompt. Where a chat template has laid out the
prompt, that EOS is no part of the example, and is taken out as the row is read.

Once read, the tokens before the response are marked: each id is replaced by its complement, −1 − id. So a
batch may mix such rows with rows of text.
"""

import numpy as np


def example_tokens(prompt: list[int], response: list[int], length: int, eos: int) -> list[int]:
    """Returns a row without its first and last token, or nothing if the example does not fit."""
    padding = length - 3 - len(prompt) - len(response)
    if padding < 0:
        return []
    return [*prompt, eos, *response] + [eos] * padding


def mark_prompts(rows: np.ndarray, eos: int, has_template: bool = False) -> np.ndarray:
    """Replaces each id before a row's response by its complement, as described above."""
    rows = rows.astype(np.int64)
    places = np.arange(rows.shape[1])
    is_eos = (rows == eos) & (places > 0)
    last_before_text = ((is_eos[:, :-1] & ~is_eos[:, 1:]) * places[:-1]).max(1)
    # Where the response has no tokens, the first EOS ends the prompt.
    ends = np.maximum(last_before_text, is_eos.argmax(1))[:, None]
    if not has_template:
        return np.where(places <= ends, ~rows, rows)
    return np.where(places < ends, ~rows, rows[:, np.minimum(places + 1, places[-1])])


def is_counted(rows: np.ndarray) -> np.ndarray:
    """Says which tokens a perplexity is a mean over: all of a text, and a response with its first EOS."""
    is_padding = (rows[:, :1] < 0) & ((rows == rows[:, -1:]).cumsum(1) > 1)
    return (rows >= 0) & ~is_padding
