"""A read-only store with a scratch folder on top, which takes what is written."""

import atexit
import logging
import shutil
import tempfile
from typing import Self

from duo_scale.errors import StoreError, StoreOutageError, UserError
from duo_scale.storage.store import OVERLAY, Store, open_store

log = logging.getLogger(__name__)


class OverlayStore(Store):
    """A store that writes to `scratch`, and reads from `base` whatever `scratch` lacks."""

    def __init__(self, scratch: Store, base: Store) -> None:
        self._scratch = scratch
        self._base = base
        # Workers on this machine open it by its URL.
        self.url = f"{OVERLAY}{scratch.url}|{base.url}"

    def url_of(self, name: str) -> str:
        return self._base.url_of(name)

    def child(self, name: str) -> Self:
        return type(self)(self._scratch.child(name), self._base.child(name))

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        return (self._scratch if self._scratch.exists(name) else self._base).read(name, span)

    def write(self, name: str, content: bytes) -> None:
        self._scratch.write(name, content)

    def create(self, name: str, content: bytes) -> bool:
        return not self._base.exists(name) and self._scratch.create(name, content)

    def exists(self, name: str) -> bool:
        return self._scratch.exists(name) or self._base.exists(name)

    def list(self, folder: str) -> list[str]:
        return sorted({*self._scratch.list(folder), *self._base.list(folder)})

    def size(self, folder: str) -> int:
        return self._scratch.size(folder) + self._base.size(folder)

    def delete(self, name: str) -> None:
        self._scratch.delete(name)

    def check(self, writable: bool = False) -> None:
        self._scratch.check(writable)


def writable(root: Store) -> Store:
    """Returns the root if it can be written, and otherwise the root with a scratch folder on top.

    So a model can be used from a root that is someone else's.
    """
    try:
        root.check(writable=True)
    except StoreOutageError:
        raise
    except (UserError, StoreError):
        log.info("%s cannot be written, so a new result is shown and not stored.", root.url)
        scratch = tempfile.mkdtemp(prefix="duo-scale-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return OverlayStore(open_store(scratch), root)
    return root
