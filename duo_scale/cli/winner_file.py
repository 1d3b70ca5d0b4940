"""The copy of a sweep's winning recipe that `sweep --out` leaves outside the root."""

import os

from duo_scale.registry.sweeps import WINNER, SweepFolder
from duo_scale.storage.outputs import is_unedited, require_replaceable, with_checksum
from duo_scale.storage.store import Store, open_store

_CHECKSUM = b"# Once this file is edited, no sweep replaces it. SHA-256 of the above: "


class WinnerFile:
    """The file named by --out. Users edit it, so an earlier copy is replaced only if it is unchanged."""

    def __init__(self, out: str, root: Store) -> None:
        self._folder = open_store(os.path.dirname(out) or ".")
        self._name = os.path.basename(out)
        self.url = self._folder.url_of(self._name)
        # A copy with no checksum is known by its original, which the sweep is about to rewrite.
        stores = [sweep.store for sweep in SweepFolder.all(root)]
        self._originals = [store.read(WINNER) for store in stores if store.exists(WINNER)]
        self._require_replaceable()

    def write(self, winner: bytes) -> None:
        self._originals.append(winner)
        # The sweep may have taken days.
        self._require_replaceable()
        self._folder.write(self._name, with_checksum(winner, _CHECKSUM, b"\n"))

    def _require_replaceable(self) -> None:
        require_replaceable(self._folder, self._name, "a sweep's unedited winner", self._is_unedited)

    def _is_unedited(self, content: bytes) -> bool:
        return content in self._originals or is_unedited(content, _CHECKSUM, b"\n")
