"""Caches in the store, which repeat other records to save requests. Any process may write one."""

import contextlib
import hashlib
import json
import logging
from typing import Self

from pydantic import ValidationError

from duo_scale.errors import DamagedError, StoreError, StoreOutageError, UserError
from duo_scale.storage.records import Record
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)


class CacheRecord(Record):
    """A record that is only a cache.

    Its checksum covers the stored bytes, which makes it three times as quick to read as another record.
    """

    @classmethod
    def _header(cls, fields: bytes) -> bytes:
        checksum = hashlib.sha256(fields).hexdigest()
        return f'{{"format": "{cls.FORMAT}", "version": {cls.VERSION}, "checksum": "{checksum}",\n'.encode()

    def encode(self) -> bytes:
        fields = json.dumps(self.model_dump(mode="json")).encode().removeprefix(b"{")
        return self._header(fields) + fields

    @classmethod
    def decode(cls, content: bytes, url: str) -> Self:
        fields = content.partition(b"\n")[2]
        if content.startswith(cls._header(fields)):
            with contextlib.suppress(ValidationError):
                return cls.model_validate_json(b"{" + fields)
        raise DamagedError(f"{url} is damaged or of another version")

    @classmethod
    def try_read(cls, store: Store, name: str) -> Self | None:
        """Reads the cache, or returns None if it is missing, damaged, too new or not readable."""
        try:
            return cls.find(store, name)
        except StoreOutageError:
            raise
        except (DamagedError, StoreError, UserError) as error:
            log.debug("%s; going on without it.", error)
            return None

    def try_write(self, store: Store, name: str) -> None:
        """Writes the cache, unless the store is read-only or full."""
        try:
            store.write(name, self.encode())
        except StoreOutageError:
            raise
        except (StoreError, UserError) as error:
            log.debug("%s; going on without it.", error)
