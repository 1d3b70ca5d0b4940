"""The marks that a deletion leaves in the root from its start to its end.

A deletion writes its mark and then looks for launches. A launch writes its record and then looks for marks.
So of two that race, at least one sees the other and gives way.
"""

import logging
from collections.abc import Collection
from typing import Annotated, ClassVar, Self

from pydantic import Field

from duo_scale.config.recipe import RUN_NAME
from duo_scale.errors import DamagedError, UserError
from duo_scale.storage.records import Record, digest
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

_DELETIONS = "deletions"

# Records may come from other people, and the folders that this one names are removed.
FolderName = Annotated[str, Field(pattern=rf"^{RUN_NAME.pattern}$")]


class Deletion(Record):
    """The runs that one command deletes, and the launches and sweeps that have no other run."""

    FORMAT: ClassVar[str] = "duo-scale/deletion"

    runs: list[FolderName]
    launches: list[FolderName] = Field(default_factory=list)
    sweeps: list[FolderName] = Field(default_factory=list)

    @classmethod
    def unfinished(cls, root: Store) -> dict[str, Self]:
        """Returns the deletions that are under way or were cut short, by the names of their marks."""
        found = {}
        for name in (f"{_DELETIONS}/{file}" for file in root.list(_DELETIONS)):
            try:
                if deletion := cls.find(root, name):
                    found[name] = deletion
            except DamagedError as error:
                log.warning("%s; going on without it.", error)
        return found

    @property
    def command(self) -> str:
        return f"duo-scale registry delete {' '.join(self.runs)}"

    def mark(self, root: Store) -> None:
        root.write(f"{_DELETIONS}/{digest(sorted(self.runs))[:16]}.json", self.encode())


def unmark(root: Store, names: Collection[str]) -> None:
    """Takes these runs out of every mark, which frees their names."""
    for mark, deletion in Deletion.unfinished(root).items():
        left = [name for name in deletion.runs if name not in names]
        if not left:
            root.delete(mark)
        elif left != deletion.runs:
            root.write(mark, Deletion(runs=left).encode())


def require_unmarked(root: Store, names: Collection[str]) -> None:
    for mark, deletion in Deletion.unfinished(root).items():
        if marked := [name for name in deletion.runs if name in names]:
            raise UserError(
                f"run {marked[0]} is being deleted. If that was cut short, finish it with "
                f"`{deletion.command}`; or, to keep what `registry list` still shows, remove "
                f"{root.url_of(mark)}"
            )
