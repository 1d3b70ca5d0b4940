"""Figures that come from counting tokens: the entropy of a text, a unigram baseline, and characters."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from duo_scale.data.pairs import is_counted
from duo_scale.data.shards import Mixture
from duo_scale.data.tokenizer import BYTES, CHARACTERS, TokenizerInfo
from duo_scale.evaluation.bound import Rows

_CHUNK_TOKENS = 2**20
# Counting more would not move the baseline, and OpenWebText has over a hundred times as many.
_MOST_CHUNKS = 64
_PSEUDOCOUNT = 0.5


def entropies(tokens: Iterable[ArrayLike]) -> np.ndarray:
    """Returns the entropy in nats of each row's token counts."""
    shares = (np.unique(row, return_counts=True)[1] / np.size(row) for row in tokens)
    return np.array([-(share * np.log(share)).sum() for share in shares])


def _chunks(data: Rows, rows: int) -> list[tuple[int, int]]:
    """Splits the first `rows` rows into (start, stop) ranges of about a million tokens."""
    size = max(1, _CHUNK_TOKENS // data.length)
    return [(start, min(start + size, rows)) for start in range(0, rows, size)]


def _subsample(chunks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns evenly spaced chunks, at most `_MOST_CHUNKS` of them."""
    return chunks[:: math.ceil(len(chunks) / _MOST_CHUNKS)]


def mean_entropy(data: Rows, rows: int) -> float:
    chunks = _subsample(_chunks(data, rows))
    return float(np.concatenate([entropies(data.read(*chunk)) for chunk in chunks]).mean())


def token_counts(data: Rows, vocabulary: int) -> np.ndarray:
    """Counts each id in the text or, if that is long, in stretches from all over it.

    A mixture's sources are counted apart, and scaled to their shares of the rows.
    """
    if not isinstance(data, Mixture):
        return _count(data, _subsample(_chunks(data, data.rows)), vocabulary)[0]
    counted = [_subsample(_chunks(part, part.rows)) for part in data.parts]
    rows = [sum(stop - start for start, stop in chunks) for chunks in counted]
    scales = [float(share * sum(rows) / own) for share, own in zip(data.shares, rows, strict=True)]
    return np.dot(scales, [token_counts(part, vocabulary) for part in data.parts])


def unigram_nll(
    train: Rows, held_out: Rows, rows: int, vocabulary: int, unscored: int | None = None
) -> float:
    """Scores the first `rows` held-out rows, in nats a token, by the training data's token frequencies.

    The BOS and EOS that frame every row cost it nothing, so a model cannot win just by learning them.
    It leaves out the token that the model does not score.
    """
    is_scored = np.arange(vocabulary) != unscored
    train_counts = token_counts(train, vocabulary) * is_scored + _PSEUDOCOUNT
    counts, framing = _count(held_out, _chunks(held_out, rows), vocabulary)
    counts = counts * is_scored
    log_frequencies = np.log(train_counts / train_counts.sum())
    return float(-(counts * log_frequencies).sum() / (counts.sum() + framing))


def characters(data: Rows, rows: int, tokenizer: TokenizerInfo) -> tuple[int, int] | None:
    """Counts the characters that are scored, and the BOS and EOS tokens that frame their rows.

    It returns None unless the tokens are characters or bytes.
    The EOS after a document or a response is a character, as a line feed would be.
    """
    if tokenizer.name not in (CHARACTERS, BYTES):
        return None
    counts, framing = _count(data, _chunks(data, rows), tokenizer.size)
    # In UTF-8 these go on with a character that another byte began.
    later_bytes = counts[0x80:0xC0].sum() if tokenizer.name == BYTES else 0
    return int(counts.sum() - later_bytes), framing


def _count(data: Rows, chunks: list[tuple[int, int]], vocabulary: int) -> tuple[np.ndarray, int]:
    """Counts each id that is scored and, apart from those, the BOS and EOS around rows of text."""
    counts = np.zeros(vocabulary)
    framing = 0
    for chunk in chunks:
        rows = data.read(*chunk)
        is_text = rows[:, 0] >= 0
        wanted = is_counted(rows)
        wanted[is_text, 0] = False
        wanted[is_text, -1] = False
        counts += np.bincount(rows[wanted], minlength=vocabulary)
        framing += 2 * int(is_text.sum())
    return counts, framing
