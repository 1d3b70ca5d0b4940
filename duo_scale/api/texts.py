"""Data that is given in memory. It is written to the root under its hash, and then read as any file is."""

import atexit
import datetime
import functools
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from duo_scale.config.source import BUILTIN, HUB, Source
from duo_scale.config.validation import validate
from duo_scale.data.sources.columns import DEFAULT_COLUMN, choose_columns
from duo_scale.data.sources.formats import has_known_suffix
from duo_scale.data.sources.records import RecordError
from duo_scale.errors import UserError
from duo_scale.storage.overlay import writable
from duo_scale.storage.store import open_root, open_store

# The key that takes the place of `url` in a source whose data is in memory.
TEXTS = "texts"
_FOLDER = "texts"
_PART_BYTES = 64 * 2**20
_LONGEST_PATH = 1024
_URL = re.compile(rf"(\w+://|{HUB}|{BUILTIN})\S+")


class Sources:
    """Turns what a caller gives as data into sources as a recipe has them."""

    def __init__(self, root: str | os.PathLike[str] | None, may_write: bool = True) -> None:
        self._root = root
        self._may_write = may_write

    def of(self, data: Any, kind: type[Source] = Source, **columns: Any) -> list[Any]:
        """Takes a path, a source with options, data in memory, or a list of sources.

        `columns` holds the options that say which columns to read of data in memory.
        """
        if isinstance(data, str | os.PathLike):
            return [os.fspath(data)]
        if _is_dataset(data):
            return self.of({TEXTS: data}, kind, **columns)
        if isinstance(data, Mapping):
            return [self._source({**columns, **data}, kind)]
        items = _as_list(data)
        are_sources = list(map(_is_source, items))
        if not any(are_sources):
            return self.of({TEXTS: items}, kind, **columns)
        if not all(are_sources):
            source, text = are_sources.index(True), are_sources.index(False)
            raise UserError(
                f"the data could be paths or texts: item {source + 1}, {items[source]!r:.80}, is like a "
                f"path, and item {text + 1}, {items[text]!r:.80}, is not. Write {{'texts': LIST}} if all "
                "are texts, or give each path as a pathlib.Path"
            )
        return [source for item in items for source in self.of(item, kind, **columns)]

    def in_settings(self, value: Any, key: str = "", lists_are_paths: bool = False) -> Any:
        """Returns a recipe, or its setting `key`, with sources in place of the data that it has in memory."""
        if value is not None and re.fullmatch(r"data\.(train|validation)|evaluate\.zero_shot\.[^.]+", key):
            is_list_of_strings = isinstance(value, list | tuple) and all(isinstance(x, str) for x in value)
            if isinstance(value, str) or (is_list_of_strings and (lists_are_paths or not value)):
                return value
            return self.of(value)
        if not isinstance(value, Mapping):
            return value
        return {
            name: self.in_settings(item, f"{key}.{name}" if key else name, lists_are_paths)
            for name, item in value.items()
        }

    def _source(self, given: Mapping[str, Any], kind: type[Source]) -> dict[str, Any]:
        _refuse_splits(given)
        source = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()
        }
        if TEXTS not in source:
            return source
        texts = source.pop(TEXTS)
        if clash := source.keys() & {"url", "format", "encoding", "split"}:
            raise UserError(f"`{min(clash)}` does not apply to data that is given as `texts`; leave it out")
        rows = _rows(texts, validate(kind, {"url": TEXTS, **source}, "the data"))
        return {"url": self._store(rows), **source}

    def _store(self, rows: Iterable[Any]) -> str:
        """Writes the rows as JSON Lines, unless the root has them already, and returns their folder's URL."""
        with tempfile.TemporaryDirectory(prefix="duo-scale-") as scratch:
            sha256 = _write_parts(rows, Path(scratch))
            # Runs and reports are named after the last part of a source.
            name = f"{_FOLDER}/texts-{sha256[:16]}"
            parts = sorted(Path(scratch).iterdir())
            root = open_root(self._root)
            store = root.child(name)
            if not all(store.exists(part.name) for part in parts):
                if not (self._may_write and writable(root) is root):
                    store = open_store(f"{_folder_of_this_process()}/{name}")
                for part in parts:
                    # Writing a part again would change its time, and so have it tokenized again.
                    store.create(part.name, part.read_bytes())
        return store.url


@functools.cache
def _folder_of_this_process() -> str:
    folder = tempfile.mkdtemp(prefix="duo-scale-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _is_dataset(value: Any) -> bool:
    # Importing `datasets` takes a second, and whoever has a Dataset has done so already.
    return "datasets" in sys.modules and isinstance(value, sys.modules["datasets"].Dataset)


def _refuse_splits(data: Mapping[str, Any]) -> None:
    if splits := [name for name, value in data.items() if name != TEXTS and _is_dataset(value)]:
        raise UserError(f"the data has the splits {', '.join(splits)}; give one, such as data[{splits[0]!r}]")


def _as_list(data: Any) -> list[Any]:
    """Returns the items of a list, a tuple, an array or a column."""
    if isinstance(data, Mapping):
        _refuse_splits(data)
    items = data.tolist() if hasattr(data, "tolist") else data
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise UserError(
            f"data cannot be given as {type(data).__name__}: give a path, a list of strings or of "
            "dictionaries, or a datasets.Dataset"
        )
    return list(items)


def _is_source(item: Any) -> bool:
    """Says whether an item of a list names a source. A mistyped file must not pass for a text."""
    if isinstance(item, Mapping):
        return ("url" in item or TEXTS in item) and item.keys() <= {TEXTS, *Source.model_fields}
    if not isinstance(item, str):
        return isinstance(item, os.PathLike) or _is_dataset(item)
    # A line such as "." or "/" is a folder too.
    if len(item) > _LONGEST_PATH or "\n" in item or not re.search(r"\w", item):
        return False
    is_like_a_file = " " not in item and (has_known_suffix(item) or "/*" in item)
    return bool(is_like_a_file or _URL.fullmatch(item) or os.path.exists(os.path.expanduser(item)))


def _rows(texts: Any, source: Source) -> Iterator[dict[str, Any]]:
    """Yields each record, with only the columns that will be read."""
    if _is_dataset(texts):
        # A format only changes the values' types, but a transform decides what they are.
        is_transformed = texts.format["type"] == "custom"
        columns = _columns_read(list(texts[:1]) if is_transformed else texts.column_names, source)
        records = texts if is_transformed else texts.with_format(None).select_columns(columns)
    else:
        records = [_record(item, number) for number, item in enumerate(_as_list(texts), 1)]
        names = list(dict.fromkeys(name for record in records for name in record))
        columns = _columns_read(names or [DEFAULT_COLUMN], source)
    if not len(records):
        raise UserError("the data is empty")
    for record in records:
        yield {column: record.get(column) for column in columns}


def _record(item: Any, number: int) -> Mapping[str, Any]:
    if item is None or isinstance(item, str):
        return {DEFAULT_COLUMN: item}
    if not isinstance(item, Mapping) or not all(isinstance(key, str) for key in item):
        raise UserError(
            f"the data, item {number}: {item!r:.60} is neither a string nor a dictionary of columns, such as "
            "{'prompt': …, 'response': …}"
        )
    return item


def _columns_read(names: list[str], source: Source) -> list[str]:
    try:
        return sorted(names[position] for position in choose_columns(names, source).positions)
    except RecordError as error:
        raise UserError(
            f"the data: {error} In Python, write data={{'texts': DATA, 'column': NAME}}."
        ) from None


def _write_parts(rows: Iterable[Any], folder: Path) -> str:
    """Writes files that each fit in memory, as a store takes whole objects. Returns the hash of them all."""
    digest = hashlib.sha256()
    part = bytearray()
    written = 0
    for number, row in enumerate(rows, 1):
        if len(part) >= _PART_BYTES:
            (folder / f"{written:05d}.jsonl").write_bytes(part)
            written += 1
            part.clear()
        try:
            line = json.dumps(row, ensure_ascii=False, default=_as_json).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise UserError(f"the data, item {number}: {error}") from None
        digest.update(line)
        part += line
    (folder / f"{written:05d}.jsonl").write_bytes(part)
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} is not text")
