"""Correcting what a run on rows of packing version 1 recorded about its validation."""

import glob
import math
import os
from collections.abc import Mapping

from duo_scale.config.recipe import Data
from duo_scale.config.source import HUB, portable

# These are the names under which such a run logged its bound, and the figures that go with it.
_BOUND = "validation_nll"
_PROPORTIONAL_TO_BOUND = {_BOUND, "validation_padding", "validation_stderr"}


def with_weighted_bound(row: dict[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Returns a history row whose bound is the weighted mean of the bounds of the mixture's sources.

    The run scored a mixture only until its first source ran out of rows. `weights` is by source.
    """
    if not row.get(_BOUND):
        return row
    total = sum(weight * row[f"{_BOUND}/{name}"] for name, weight in weights.items())
    ratio = total / sum(weights.values()) / row[_BOUND]
    if math.isclose(ratio, 1):
        return row
    # The other figures were not logged by source. Kept in proportion, they judge the run against guessing
    # as before.
    return row | {name: row[name] * ratio for name in row.keys() & _PROPORTIONAL_TO_BOUND}


def held_out_sources(data: Data, training_sources: list[str], recorded: list[str]) -> list[str]:
    """Lists the sources of the held-out rows. The record may list all, though only the last gave any."""
    if _is_cut_as_one_text(data) and recorded == training_sources:
        return recorded[-1:]
    return recorded


def lopsided_hold_out(run: str, data: Data, training_sources: list[str], held_out: list[str]) -> str | None:
    """Returns a warning if the run held out rows from only the last of its files."""
    if not _is_cut_as_one_text(data):
        return None
    # A prepared data set stands for the sources that it was made of.
    count = max(len(data.train), len(training_sources))
    if count == 1 and not _is_folder_or_glob(training_sources[0]):
        return None
    text = f"{count} sources" if count > 1 else "a folder or glob as its source"
    return (
        f"{run} has {text}, and its held-out rows are the end of the text, in "
        f"{', '.join(map(portable, held_out))}. A new run holds out from every file"
    )


def _is_cut_as_one_text(data: Data) -> bool:
    """Says whether the validation rows were held out of the training sources, and those are no mixture."""
    return not data.validation and not data.train[0].weight


def _is_folder_or_glob(url: str) -> bool:
    """Says whether a URL names several files. A remote folder is known by its lack of an extension."""
    if url.startswith((HUB, "http://", "https://")):
        return False
    path = os.path.expanduser(url.removeprefix("file://"))
    if os.path.exists(path):
        return os.path.isdir(path)
    return glob.has_magic(url) or url.endswith("/") or ("://" in url and not os.path.splitext(url)[1])
