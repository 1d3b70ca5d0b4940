"""Data sets on the Hugging Face hub, or in a local folder laid out like one."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from duo_scale.config.source import HUB, Source
from duo_scale.data.downloads import download_from_hub
from duo_scale.data.sources.arrow_rows import read_batches
from duo_scale.data.sources.columns import choose_columns
from duo_scale.data.sources.errors import listing, option
from duo_scale.data.sources.locate import locate
from duo_scale.data.sources.records import Record, RecordError
from duo_scale.errors import DuoScaleError, SourceMissingError, UserError
from duo_scale.storage.records import digest

_BATCH_ROWS = 1000
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class HubReader:
    """Reads through `datasets`, which downloads once and then maps its cache into memory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._path = os.path.expanduser(source.url.removeprefix(HUB))
        self._local_files = locate(self._path) if os.path.isdir(self._path) else []
        self._fraction = 0.0
        self._named = _named_splits(source.split)
        # A few records of OpenWebText must not cost the download of all of it.
        # `datasets` streams only whole splits, and not `train[:1%]` or `train+test`.
        self._streams = source.limit is not None and not re.search(r"[\[+]", source.split or "")
        if not self._local_files and not _HUB_ID.fullmatch(self._path):
            raise SourceMissingError(f"{source.url} is neither a folder nor an id like `hub:ORG/NAME`.")

    def identity(self) -> dict[str, Any]:
        if self._local_files:
            return {"url": HUB, "files": [file.stamp() for file in self._local_files]}
        return {"url": self._source.url}

    def records(self) -> Iterator[Record]:
        self._fraction = 0.0
        dataset = self._load()
        names = dataset.column_names
        try:
            columns = choose_columns(names, self._source)
        except RecordError as error:
            raise UserError(f"{self._source.url}: {error}") from None
        batches = self._batches(dataset, [names[position] for position in columns.positions])
        return read_batches(batches, names, columns, self._source.url)

    def fraction_read(self) -> float:
        return self._fraction

    def size(self) -> None:
        return None

    def _load(self) -> Any:
        import datasets

        url = self._source.url
        try:
            return download_from_hub(url, self._fetch, datasets.config.HF_DATASETS_CACHE)
        except DuoScaleError:
            raise
        except (FileNotFoundError, ConnectionError) as error:
            raise SourceMissingError(
                f"{url} cannot be fetched: {error}\nCheck the id, {option('revision')} and the "
                "network, and set HF_TOKEN if the data set is private or gated."
            ) from error
        except Exception as error:  # `datasets` has no exception type of its own for a wrong name.
            cause = f"{error}: {error.__cause__}" if error.__cause__ else error
            advice = ""
            if type(error) is ValueError:
                advice = f"\nCheck {option('subset')} and {option('split')}."
            verb = "streamed" if self._streams else "loaded"
            raise UserError(f"{url} cannot be {verb}: {cause}{advice}") from error

    def _fetch(self) -> Any:
        import datasets

        builder = self._builder()
        # Without the hub, a builder has no files, but only what was prepared before.
        splits = [str(name) for name in builder.config.data_files or builder.info.splits]
        split = self._choose_split(splits)
        if self._named and builder.config.data_files and self._named != set(splits):
            _leave_out(builder, set(splits) - self._named)
        if self._streams:
            stream = builder.as_streaming_dataset(split)
            return datasets.Dataset.from_list(list(stream.take(self._source.limit)))
        builder.download_and_prepare()
        return builder.as_dataset(split)

    def _builder(self) -> Any:
        """Returns the data set's builder.

        When only some splits are wanted, they get a cache of their own, so that no other program mistakes
        them for the whole data set.
        """
        import datasets

        load = partial(
            datasets.load_dataset_builder, self._path, self._source.subset, revision=self._source.revision
        )
        own = os.path.join(datasets.config.HF_DATASETS_CACHE, "duo-scale", "+".join(sorted(self._named)))
        if self._local_files:
            # `datasets` does not notice a change to the files that a folder's card names.
            return load(cache_dir=os.path.join(own, digest(self.identity())[:16]))
        if not self._named:
            return load()
        # Without the hub this fails, unless the whole data set is cached.
        with suppress(Exception):
            whole = load()
            is_prepared = os.path.exists(os.path.join(whole.cache_dir, datasets.config.DATASET_INFO_FILENAME))
            if is_prepared or self._named == set(whole.config.data_files):
                return whole
        return load(cache_dir=own)

    def _choose_split(self, splits: list[str]) -> str:
        if self._source.split is None and len(splits) == 1:
            return splits[0]
        if self._source.split is None or not self._named <= set(splits):
            raise UserError(
                f"{self._source.url} has the splits {listing(splits)}. Choose one with {option('split')}."
            )
        return self._source.split

    def _batches(self, dataset: Any, columns: list[str]) -> Iterator[Any]:
        rows = 0
        for batch in dataset.select_columns(sorted(set(columns))).with_format("arrow").iter(_BATCH_ROWS):
            yield batch
            rows += len(batch)
            self._fraction = rows / len(dataset)


def _named_splits(split: str | None) -> set[str]:
    """Returns the names in a split such as `train[:1%]+test`, or none if all splits are meant."""
    return set() if split in (None, "all") else set(re.findall(r"(?:^|\+)\s*(\w[\w.]*)", str(split)))


def _leave_out(builder: Any, splits: set[str]) -> None:
    """Removes splits from a builder, since `datasets` prepares all that it knows, whichever is asked for."""
    for name in splits:
        del builder.config.data_files[name]
        # The rows of the other splits are still checked against the data set's card.
        (builder.info.splits or {}).pop(name, None)
    # Or it would ask for the room that all splits need.
    builder.info.size_in_bytes = None
