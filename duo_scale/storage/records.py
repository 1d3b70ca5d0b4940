"""JSON documents that carry their format, its version and their own checksum."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from duo_scale.config.base import STORED
from duo_scale.errors import DamagedError, UnknownFormatError
from duo_scale.old_formats.records_v1_v2 import upgrade
from duo_scale.storage.store import Store


def digest(value: Any) -> str:
    """Returns the SHA-256 of a JSON value, whatever its key order and spacing."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def age(moment: str) -> float:
    """Returns the seconds since a time that `now` gave."""
    return (datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()


class Part(BaseModel):
    """An immutable model that can be a field of a record."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def _stays_inside(name: str) -> str:
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError("a record may name only objects in its own folder")
    return name


# Records may come from other people, and pruning deletes what they name.
InnerName = Annotated[str, AfterValidator(_stays_inside)]


class Record(Part):
    """A stored JSON document. Subclasses set FORMAT, and raise VERSION when their fields change.

    An earlier version that needs more than defaults for its missing fields is converted in `old_formats`.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1
    INDENT: ClassVar[int | None] = 1

    def encode(self) -> bytes:
        document = {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}
        return json.dumps({**document, "checksum": digest(document)}, indent=self.INDENT).encode()

    @classmethod
    def decode(cls, content: bytes, url: str) -> Self:
        """Parses a stored record of this or an earlier version. `url` names it in errors."""
        try:
            document = json.loads(content)
            intact = document.pop("checksum") == digest(document)
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise DamagedError(f"{url} is damaged: it does not match its checksum")
        found = document.pop("format", None)
        version = document.pop("version", None)
        if found != cls.FORMAT:
            raise UnknownFormatError(f"{url} is a {found} record, where a {cls.FORMAT} was expected")
        if version not in range(1, cls.VERSION + 1):
            raise UnknownFormatError(
                f"{url} has version {version} of its format, and this release reads up to version "
                f"{cls.VERSION}; upgrade duo-scale"
            )
        try:
            return cls.model_validate(upgrade(document, found, version), context=STORED)
        except ValidationError as error:
            field = ".".join(str(part) for part in error.errors()[0]["loc"])
            raise UnknownFormatError(
                f"this release does not understand {field} in {url}; upgrade duo-scale"
            ) from None

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        return cls.decode(store.read(name), store.url_of(name))

    @classmethod
    def find(cls, store: Store, name: str) -> Self | None:
        """Reads the record, or returns None if there is none."""
        try:
            return cls.read(store, name)
        except FileNotFoundError:
            return None


class Blob(Part):
    """A stored object's name, size and checksum, as a record lists it."""

    name: InnerName
    size: int
    sha256: str

    @classmethod
    def write(cls, store: Store, name: str, content: bytes) -> Self:
        """Stores the content, and returns its description."""
        store.write(name, content)
        return cls.of(name, content)

    @classmethod
    def of(cls, name: str, content: bytes) -> Self:
        """Describes the content without storing it."""
        return cls(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())

    def read(self, store: Store) -> bytes:
        """Returns the content, once it has been checked against its checksum."""
        # A second read tells damage on the way from damage at rest.
        for _ in range(2):
            try:
                content = store.read(self.name)
            except FileNotFoundError:
                raise DamagedError(f"{store.url_of(self.name)} is missing") from None
            if hashlib.sha256(content).hexdigest() == self.sha256:
                return content
        raise DamagedError(f"{store.url_of(self.name)} is damaged: it does not match its checksum")
