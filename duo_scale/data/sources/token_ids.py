"""A record's token ids, with the columns that say which of them are padding and which are to be learnt."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from duo_scale.data.sources.records import RecordError, TokenIds

# These are 1 where a token is to be learnt. The first two are TRL's.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
ID_EXTRAS = ("attention_mask", "labels", *_LOSS_MASKS)
_IGNORED_LABEL = -100
_SPELT_IDS = re.compile(r"\s*\[?[-0-9,\s]*\]?\s*")


def are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def decoded_ids(text: str) -> list[int]:
    """Reads a list that a string spells, as it must in a CSV file."""
    if not _SPELT_IDS.fullmatch(text):
        raise RecordError(f"{text!r:.40} is not a whole list of token ids. Save it as JSON or Parquet.")
    return [int(each) for each in re.findall(r"-?[0-9]{1,30}", text)]


def read_ids(ids: list[int], extras: Mapping[str, Any], place: str) -> TokenIds:
    values = np.array(ids)
    lists = {name: _one_for_each(name, value, len(ids)) for name, value in extras.items()}
    masks = {name: each for name, each in lists.items() if each is not None}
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
    return TokenIds(
        values[is_token], place, is_learnt=is_learnt[is_token], may_be_padded="attention_mask" not in masks
    )


def _one_for_each(name: str, value: Any, count: int) -> np.ndarray | None:
    """Returns None where the value is no list, as the label of a whole text is not."""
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
