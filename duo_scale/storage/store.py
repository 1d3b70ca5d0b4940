"""A folder or a prefix of a bucket, seen as named objects that appear whole or not at all."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from duo_scale.config.base import without_credentials
from duo_scale.errors import UserError

ROOT_VARIABLE = "DUO_SCALE_ROOT"
DEFAULT_ROOT = "duo-store"
OVERLAY = "overlay+file://"


class Store(ABC):
    """Named objects under one URL.

    Reading a missing object raises FileNotFoundError. Other failures raise StoreError or UserError.
    """

    url: str

    @property
    def local_path(self) -> Path | None:
        """Returns the store's folder, or None if it is not simply a folder."""
        return None

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    @abstractmethod
    def child(self, name: str) -> Self:
        """Returns the store that is the folder `name` of this one."""

    @abstractmethod
    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        """Returns the object, or as much of the byte range `span` as it has."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Writes the object, in place of any that has this name."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Writes only if the name is free. Of several racing writers, exactly one gets True."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def list(self, folder: str) -> list[str]:
        """Returns the sorted names of the objects and folders directly in `folder`."""

    def list_after(self, folder: str, name: str) -> Sequence[str]:
        """Lists the objects in `folder` that sort after `name`. In S3, earlier ones cost no request."""
        return [found for found in self.list(folder) if found > name]

    @abstractmethod
    def size(self, folder: str) -> int:
        """Returns the number of bytes stored under `folder`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Removes an object or a whole folder, if it is there."""

    @abstractmethod
    def check(self, writable: bool = False) -> None:
        """Fails at once, with the cause, if the store cannot be used."""


def require_no_credentials(url: str) -> None:
    """Refuses a URL that holds a password or a key, since URLs reach logs and records."""
    try:
        without_credentials(url)
    except ValueError as error:
        raise UserError(str(error)) from None


def open_store(url: str) -> Store:
    """Opens a folder or a bucket's URL, without checking that it can be used."""
    if url.startswith(OVERLAY):
        from duo_scale.storage.overlay import OverlayStore

        return OverlayStore(*map(open_store, url.removeprefix(OVERLAY).split("|", 1)))
    require_no_credentials(url)
    scheme, separator, rest = url.partition("://")
    if separator and scheme != "file":
        from duo_scale.storage.schemes import open_bucket

        return open_bucket(url)
    from duo_scale.storage.folder import FolderStore

    return FolderStore(Path(rest if separator else url).expanduser().resolve())


def open_root(url: str | os.PathLike[str] | None = None) -> Store:
    """Opens and checks the root: the one given, else that in DUO_SCALE_ROOT, else the default."""
    store = open_store(os.fspath(url or os.environ.get(ROOT_VARIABLE) or DEFAULT_ROOT))
    store.check()
    return store


def locate(root: Store, url: str) -> Store:
    """Opens the store at `url`. A relative URL lies in the root, so a root can be moved or copied."""
    return open_store(url) if "://" in url or os.path.isabs(url) else root.child(url)
