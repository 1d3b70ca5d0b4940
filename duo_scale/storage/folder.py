"""A store in a local or network folder."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from duo_scale.errors import StoreError, StoreOutageError, UserError
from duo_scale.storage.retries import retry_through_outage
from duo_scale.storage.store import Store

T = TypeVar("T")

# How NFS, Lustre and FUSE report a server that is away, has restarted or has evicted this client.
_OUTAGE = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.ENOTCONN, errno.EHOSTDOWN)


def is_outage(error: Exception) -> bool:
    """Says whether the error means that a file server is away for now."""
    return isinstance(error, OSError) and error.errno in _OUTAGE


class FolderStore(Store):
    """A store whose objects are files.

    Each is written under a hidden name and then renamed or linked, so that it appears whole.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.url = str(path)

    @property
    def local_path(self) -> Path:
        return self._path

    def child(self, name: str) -> Self:
        return type(self)(self._path / name)

    def _call(self, verb: str, name: str, action: Callable[[], T]) -> T:
        """Runs `action`, waits out an outage, and turns any other failure into one of the store's errors."""
        try:
            return retry_through_outage(action, is_outage, f"{verb} {self.url_of(name)}")
        except OSError as error:
            if verb != "write" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise FileNotFoundError(self.url_of(name)) from None
            raise StoreError(f"cannot {verb} {self.url_of(name)}: {error.strerror}") from None

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        def get() -> bytes:
            with open(self._path / name, "rb") as file:
                if span is None:
                    return file.read()
                file.seek(span[0])
                return file.read(span[1] - span[0])

        return self._call("read", name, get)

    def write(self, name: str, content: bytes) -> None:
        def put() -> None:
            with self._staged(name, content) as staged:
                os.replace(staged, self._path / name)

        self._call("write", name, put)

    def create(self, name: str, content: bytes) -> bool:
        attempts = 0

        def put() -> bool:
            nonlocal attempts
            attempts += 1
            with self._staged(name, content) as staged:
                try:
                    os.link(staged, self._path / name)
                except FileExistsError:
                    # NFS may report a link that it did make as existing already.
                    return staged.stat().st_nlink > 1
                return True

        # An earlier attempt may have succeeded and lost only its answer.
        return self._call("write", name, put) or (attempts > 1 and self.read(name) == content)

    @contextlib.contextmanager
    def _staged(self, name: str, content: bytes) -> Iterator[Path]:
        """Writes the content durably under a hidden name beside its real one, and yields that path."""
        folder = (self._path / name).parent
        staged = folder / f".{uuid.uuid4().hex}.partial"
        try:
            _make_folder(folder)
            with open(staged, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield staged
            _sync_folder(folder)
        finally:
            with contextlib.suppress(OSError):
                staged.unlink()

    def exists(self, name: str) -> bool:
        try:
            self._call("read", name, (self._path / name).stat)
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str) -> list[str]:
        try:
            names = self._call("list", folder, lambda: os.listdir(self._path / folder))
        except FileNotFoundError:
            return []
        return sorted(name for name in names if not name.startswith("."))

    def size(self, folder: str) -> int:
        def add_up() -> int:
            return sum(path.stat().st_size for path in (self._path / folder).rglob("*") if path.is_file())

        return self._call("list", folder, add_up)

    def delete(self, name: str) -> None:
        path = self._path / name
        with contextlib.suppress(FileNotFoundError):
            self._call("delete", name, lambda: shutil.rmtree(path) if path.is_dir() else path.unlink())

    def check(self, writable: bool = False) -> None:
        if self.exists("") and not self._call("read", "", self._path.is_dir):
            raise UserError(f"{self.url} is a file; a store needs a folder")
        if not writable:
            return
        probe = f".{uuid.uuid4().hex}.probe"
        try:
            self.create(probe, b"")
            self.delete(probe)
        except StoreOutageError:
            raise
        except StoreError as error:
            cause = str(error).rpartition(": ")[2]
            raise UserError(
                f"cannot write to {self.url}: {cause}. Choose a writable folder on a file system "
                "with hard links"
            ) from None


def _make_folder(folder: Path) -> None:
    """Creates the folder and its missing parents, and syncs each new entry to disk."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Flushes a folder's entries, or a power cut could keep a manifest and lose the files it names."""
    # Some network file systems cannot sync a folder, and do not need to.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
