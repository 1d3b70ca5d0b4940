"""A record's token ids, with the columns that say which of them are padding and which are to be learnt."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from duo_scale.data.sources.records import RecordError, TokenRecord

# These are 1 where a token is to be learnt. The first two are TRL's.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
ID_EXTRAS = ("attention_mask", "labels", *_LOSS_MASKS)
_IGNORED_LABEL = -100
_IDS_AS_TEXT = re.compile(r"\s*\[?[-0-9,\s]*\]?\s*")


def are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def decoded_ids(text: str) -> list[int]:
    """Reads a list of ids from a string, as a CSV file must hold it."""
    if not _IDS_AS_TEXT.fullmatch(text):
        raise RecordError(f"{text!r:.40} is not a whole list of token ids. Save it as JSON or Parquet.")
    return [int(number) for number in re.findall(r"-?[0-9]{1,30}", text)]


def read_ids(ids: list[int], extras: Mapping[str, Any], place: str) -> TokenRecord:
    """Drops the padding from a record's ids, and marks those to learn, by their masks and labels."""
    values = np.array(ids)
    lists = {name: _per_token_values(name, value, len(ids)) for name, value in extras.items()}
    masks = {name: mask for name, mask in lists.items() if mask is not None}
    is_token = masks["attention_mask"] != 0 if "attention_mask" in masks else np.ones(len(ids), bool)
    is_learnt = np.ones(len(ids), bool)
    for name in masks.keys() & _LOSS_MASKS:
        is_learnt &= masks[name] != 0
    if "labels" in masks:
        is_learnt &= masks["labels"] != _IGNORED_LABEL
        if len(other := np.flatnonzero(is_token & is_learnt & (masks["labels"] != values))):
            raise RecordError(
                f"label {other[0] + 1} is neither the id in its place nor {_IGNORED_LABEL}. Do not shift "
                "`labels` or, if they are not a language model's, rename the column."
            )
    return TokenRecord(
        values[is_token], place, is_learnt=is_learnt[is_token], may_be_padded="attention_mask" not in masks
    )


def _per_token_values(name: str, value: Any, count: int) -> np.ndarray | None:
    """Returns a column that has a number for each id, or None for another value, such as a class."""
    if isinstance(value, str) and len(re.findall("[0-9]+", value[:100])) > 1:
        value = decoded_ids(value)
    if not isinstance(value, list) or not value:
        return None
    if len(value) != count or not set(map(type, value)) <= {int, bool, float}:
        raise RecordError(
            f"`{name}` must have a number for each of the {count:,} token ids, and has {len(value):,} "
            "values. If it means something else, rename the column."
        )
    return np.array(value)
