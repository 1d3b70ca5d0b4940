"""The files of a source, one after another."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.downloads import download
from duo_scale.data.sources.formats import SourceFile, needs_seeking, read_entry
from duo_scale.data.sources.locate import File, beside, locate
from duo_scale.data.sources.records import Record
from duo_scale.data.sources.saved import data_files
from duo_scale.errors import DownloadError, DuoScaleError, SourceMissingError, StoreError, UserError
from duo_scale.old_formats import packing_v1

_BLOCK_BYTES = 8 * 2**20


class FileReader:
    """A file, a folder or a glob, local or remote."""

    def __init__(self, source: Source) -> None:
        self._source = source
        files = data_files(locate(source.url), source, _read_whole)
        self._indexes = {} if packing_v1.ignores_indexes(source) else _indexes(files)
        index_urls = {index.url for index in self._indexes.values()}
        self._files = [file for file in files if file.url not in index_urls]
        sizes = [file.size for file in self._files]
        self._size = None if None in sizes else sum(filter(None, sizes))
        self._finished_bytes = 0
        self._open: _OpenFile | None = None
        # Rises with each file that is opened, and each member of a zip.
        self.file_number = 0

    def identity(self) -> dict[str, Any]:
        return {"files": [file.stamp() for file in (*self._files, *self._indexes.values())]}

    def records(self) -> Iterator[Record]:
        self._finished_bytes = 0
        for file in self._files:
            self._count_file()
            entry = SourceFile(
                file.label,
                file.name,
                file.in_folder,
                len(self._files) == 1,
                file.size or sys.maxsize,
                on_member=self._count_file,
            )
            if index := self._indexes.get(file.url):
                entry = entry._replace(open_index=partial(_open_buffered, index))
            self._open = _OpenFile(file, seeks=needs_seeking(file.name, self._source))
            with closing(self._open):
                yield from read_entry(io.BufferedReader(self._open), entry, self._source)
            self._open = None
            self._finished_bytes += file.size or 0
        self._finished_bytes = 0

    def _count_file(self) -> None:
        self.file_number += 1

    def fraction_read(self) -> float:
        read = self._finished_bytes + (self._open.bytes_read if self._open else 0)
        return read / self._size if self._size else 0.0

    def size(self) -> int | None:
        return self._size


def _indexes(files: list[File]) -> dict[str, File]:
    """Returns Megatron's .idx for each .bin that has one, by the URL of the .bin."""
    listed = {file.path: file for file in files}
    indexes = {}
    for file in files:
        stem, suffix = os.path.splitext(file.path)
        if suffix == ".bin":
            # A folder's listing is complete, but a name or a glob may leave the index out.
            index = listed.get(f"{stem}.idx")
            if index is None and not file.in_folder:
                index = beside(file, ".idx")
            if index:
                indexes[file.url] = index
    return indexes


def _open_buffered(file: File) -> io.BufferedReader:
    return io.BufferedReader(_OpenFile(file, seeks=False))


def _read_whole(file: File) -> bytes:
    with _OpenFile(file, seeks=False) as stream:
        return stream.readall()


class _OpenFile(io.RawIOBase):
    """Counts the bytes read, and keeps a failure of the disk or network apart from damage to the file."""

    def __init__(self, file: File, seeks: bool) -> None:
        self._file = file
        self._handle: Any = io.BytesIO()
        self.bytes_read = 0
        with self._explaining_failures():
            self._handle, self._seekable = _open(file, seeks)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def readinto(self, buffer: Any) -> int:
        with self._explaining_failures():
            data = self._handle.read(len(buffer))
        buffer[: len(data)] = data
        self.bytes_read = min(self.bytes_read + len(data), self._file.size or 0)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = self._handle.seek(offset, whence)
        if position == 0:  # A reader that has checked the file now begins to read it.
            self.bytes_read = 0
        return position

    def tell(self) -> int:
        return self._handle.tell()

    def close(self) -> None:
        if not self.closed:
            self._handle.close()
        super().close()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except DownloadError as error:
            raise StoreError(str(error)) from error
        except DuoScaleError:
            raise
        except FileNotFoundError as error:
            raise SourceMissingError(f"{self._file.label} no longer exists.") from error
        except PermissionError as error:
            raise UserError(f"{self._file.label} cannot be read: permission is denied.") from error
        except Exception as error:  # Each file system has exceptions of its own.
            raise StoreError(f"Reading {self._file.label} failed: {error!r}. Try again.") from error


class _WebFile:
    """Opens the file again where a read failed, provided that it is still the same file."""

    def __init__(self, file: File, ranges: bool) -> None:
        self._file = file
        self._ranges = ranges
        self._handle: Any = None
        self._position = 0

    def read(self, size: int) -> bytes:
        return download(self._file.url, lambda: self._read(size))

    def seek(self, offset: int, whence: int) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size or 0}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle = None

    def _read(self, size: int) -> bytes:
        try:
            if self._handle is None:
                self._connect()
            if self._ranges:
                self._handle.seek(self._position)
            data = self._handle.read(size)
        except Exception:
            self.close()
            raise
        self._position += len(data)
        return data

    def _connect(self) -> None:
        file = self._file
        if self._position and locate(file.url)[0].stamp() != file.stamp():
            raise StoreError(f"{file.url} changed while it was read. Try again.")
        self._handle = file.filesystem.open(file.path, "rb", block_size=_BLOCK_BYTES if self._ranges else 0)
        behind = 0 if self._ranges else self._position
        while behind:
            if not (skipped := len(self._handle.read(min(behind, _BLOCK_BYTES)))):
                raise StoreError(f"{file.url} changed while it was read. Try again.")
            behind -= skipped


def _open(file: File, seeks: bool) -> tuple[Any, bool]:
    """Returns a binary handle, and whether it can seek."""
    if file.filesystem is None:
        return open(file.path, "rb", buffering=0), True
    if file.on_web:
        ranges = seeks and download(file.url, lambda: _serves_ranges(file))
        return _WebFile(file, ranges), ranges
    return file.filesystem.open(file.path, "rb", block_size=_BLOCK_BYTES), True


def _serves_ranges(file: File) -> bool:
    """Tries a range request, since many servers honour one without saying so.

    With ranges, one member of a huge zip costs only its own bytes.
    """
    try:
        with file.filesystem.open(file.path, "rb", cache_type="none") as handle:
            handle.seek(1)
            return len(handle.read(1)) == 1
    except ValueError:
        return False
