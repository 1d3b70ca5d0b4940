"""The warnings that anyone who reads a run's figures must be given."""

import glob
import os
from collections.abc import Iterator

from duo_scale.config.source import HUB, portable
from duo_scale.registry.blow_ups import blow_up
from duo_scale.registry.records import RunRecord, format_left_out
from duo_scale.registry.run import VALIDATION_METRIC, Run


def held_out_sources(record: RunRecord) -> list[str]:
    """Lists the sources of the held-out rows.

    A run of packing version 1 may record every training source, though only the last had rows held out.
    """
    data = record.recipe.data
    listed = record.validation_data.sources if record.validation_data else []
    if record.packing_version > 1 or data.validation or data.train[0].weight:
        return listed
    lists_all_sources = record.train_data is not None and record.train_data.sources == listed
    return listed[-1:] if lists_all_sources else listed


def _is_folder_or_glob(url: str) -> bool:
    """Says whether a URL names several files. A remote folder is known by its lack of an extension."""
    if url.startswith((HUB, "http://", "https://")):
        return False
    path = os.path.expanduser(url.removeprefix("file://"))
    if os.path.exists(path):
        return os.path.isdir(path)
    return glob.has_magic(url) or url.endswith("/") or ("://" in url and not os.path.splitext(url)[1])


def lopsided_hold_out(record: RunRecord) -> str | None:
    """Returns a warning if a run of packing version 1 held out rows from only the last of its files."""
    data = record.recipe.data
    if record.packing_version > 1:
        return None
    if record.train_data is None or record.round or data.validation or data.train[0].weight:
        return None
    # A prepared data set stands for the sources that it was made of.
    count = max(len(data.train), len(record.train_data.sources))
    if count == 1 and not _is_folder_or_glob(record.train_data.sources[0]):
        return None
    text = f"{count} sources" if count > 1 else "a folder or glob as its source"
    return (
        f"{record.name} has {text}, and its held-out rows are the end of the text, in "
        f"{', '.join(map(portable, held_out_sources(record)))}. A new run holds out from every file"
    )


def _examples_left_out(record: RunRecord) -> Iterator[str]:
    for side, pin in (("training", record.train_data), ("validation", record.validation_data)):
        if pin and pin.examples_left_out and not record.round:
            yield f"{record.name}'s {side} leaves out {format_left_out(pin.examples_left_out)}"


def warnings_about(run: Run) -> Iterator[str]:
    """Yields a sentence for each thing that makes the run's figures misleading."""
    yield from filter(None, (blow_up(run, run.step), lopsided_hold_out(run.record)))
    yield from _examples_left_out(run.record)
    counts = dict.fromkeys(run.rows_validated(row) for row in run.history if VALIDATION_METRIC in row)
    if len(counts) > 1:
        yield (
            f"{run.name} was validated on {', then '.join(f'{count:,}' for count in counts)} rows, and "
            "bounds on different rows do not compare"
        )
