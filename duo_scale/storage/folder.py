"""A store in a local or network folder."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from duo_scale.errors import StoreError, UserError
from duo_scale.storage.store import Store


class FolderStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.url = str(path)

    @property
    def local_path(self) -> Path:
        return self._path

    def child(self, name: str) -> Self:
        return type(self)(self._path / name)

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        try:
            with open(self._path / name, "rb") as file:
                if span is None:
                    return file.read()
                file.seek(span[0])
                return file.read(span[1] - span[0])
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(self.url_of(name)) from None
        except OSError as error:
            raise StoreError(f"cannot read {self.url_of(name)}: {error.strerror}") from None

    def write(self, name: str, content: bytes) -> None:
        with self._staged(name, content) as staged:
            os.replace(staged, self._path / name)

    def create(self, name: str, content: bytes) -> bool:
        with self._staged(name, content) as staged:
            try:
                os.link(staged, self._path / name)
            except FileExistsError:
                # NFS may report a link that it did make as existing already.
                return staged.stat().st_nlink > 1
            return True

    @contextlib.contextmanager
    def _staged(self, name: str, content: bytes) -> Iterator[Path]:
        """The content, safely on disk under a hidden name beside its real one."""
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
        except OSError as error:
            raise StoreError(f"cannot write {self.url_of(name)}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                staged.unlink()

    def exists(self, name: str) -> bool:
        return os.path.exists(self._path / name)

    def list(self, folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._path / folder) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise StoreError(f"cannot list {self.url_of(folder)}: {error.strerror}") from None

    def size(self, folder: str) -> int:
        return sum(path.stat().st_size for path in (self._path / folder).rglob("*") if path.is_file())

    def delete(self, name: str) -> None:
        path = self._path / name
        try:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise StoreError(f"cannot delete {self.url_of(name)}: {error.strerror}") from None

    def check(self, writable: bool = False) -> None:
        if self._path.exists() and not self._path.is_dir():
            raise UserError(f"{self.url} is a file; a store needs a folder")
        if not writable:
            return
        probe = f".{uuid.uuid4().hex}.probe"
        try:
            self.create(probe, b"")
            self.delete(probe)
        except StoreError as error:
            cause = str(error).rpartition(": ")[2]
            raise UserError(
                f"cannot write to {self.url}: {cause}. Choose a writable folder on a file system "
                "with hard links"
            ) from None


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Without this a power cut can keep a manifest and lose the files it names."""
    # Some network file systems cannot sync a folder, and do not need to.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
