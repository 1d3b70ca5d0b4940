"""Copies of plug-ins' source code, kept under their hash. Nothing here runs them."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar, Self

from duo_scale.errors import DamagedError
from duo_scale.storage.records import Blob, Record, digest
from duo_scale.storage.store import Store

RECORD = "plugin.json"


class PluginRecord(Record):
    """The list of a plug-in's files, written after them."""

    FORMAT: ClassVar[str] = "duo-scale/plugin"

    files: list[Blob]


def folder_of(ref: str) -> str:
    """Returns the folder in a root that holds a plug-in's code, given its ref or its hash."""
    return f"plugins/{ref.rpartition('@')[2]}"


@dataclass(frozen=True)
class PluginCode:
    """The source files of one version of a plug-in."""

    # Each file's content by its name. In a package, every name begins with the package's folder.
    files: dict[str, bytes]

    @property
    def sha256(self) -> str:
        """The code's hash. For a single file it is what `sha256sum` gives, whatever the file's name."""
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        first = min(hashes)
        return digest(hashes) if "/" in first else hashes[first]

    def stored_files(self) -> dict[str, bytes]:
        """Returns the files of a copy by their names in a root or an export. The record is the last."""
        record = PluginRecord(files=[Blob.of(name, content) for name, content in self.files.items()])
        folder = folder_of(self.sha256)
        files = self.files | {RECORD: record.encode()}
        return {f"{folder}/{name}": content for name, content in files.items()}

    def save(self, root: Store) -> None:
        for name, content in self.stored_files().items():
            root.write(name, content)

    @classmethod
    def read(cls, root: Store, ref: str) -> Self:
        store = root.child(folder_of(ref))
        if (record := PluginRecord.find(store, RECORD)) is None:
            raise DamagedError(f"{store.url_of(RECORD)} is missing")
        code = cls({file.name: file.read(store) for file in record.files})
        if not code.files or not ref.endswith(f"@{code.sha256}"):
            raise DamagedError(f"{store.url} is not the code that its name stands for")
        return code
