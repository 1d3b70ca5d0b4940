"""A bounded folder of fetched rows, shared by every worker and run on a machine.

It is only ever an optimisation: readers check what they get from it, and go to the store when it fails.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Self

from duo_scale.config import environment

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "DUO_SCALE_CACHE"
SIZE_VARIABLE = "DUO_SCALE_CACHE_GB"
_DEFAULT_GB = 20
_SUFFIX = ".rows"
_DISK_BLOCK = 4096
# Evicting means listing the folder, so it makes room for many files at once.
_SHARE_AFTER_EVICTION = 0.8
# Checkpoints and other people's work may need the same disk.
_FREE_BYTES_LEFT = 2 * 10**9


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class RowCache:
    """A least-recently-used cache of at most `limit` bytes, in a folder."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self.limit = limit
        self._has_warned = False

    @classmethod
    def of_this_machine(cls) -> Self:
        """Returns the cache that the environment variables describe."""
        # Not the home folder, which on a cluster is small and far away.
        default = Path(tempfile.gettempdir(), f"duo-scale-rows-{os.getuid()}")
        limit = int(environment.number(SIZE_VARIABLE, _DEFAULT_GB, "gigabytes") * 1e9)
        return cls(Path(os.environ.get(FOLDER_VARIABLE) or default).expanduser(), limit)

    def get(self, name: str) -> bytes | None:
        """Returns the cached content, or None, and marks it as recently used."""
        path = self._folder / (name + _SUFFIX)
        try:
            content = path.read_bytes()
            os.utime(path)
        except OSError:
            return None
        return content

    def put(self, name: str, content: bytes) -> None:
        """Stores content if there is room. A failure is only a warning, given once."""
        size = _on_disk(len(content))
        if size > self.limit * _SHARE_AFTER_EVICTION:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._folder.stat().st_uid != os.getuid():
                raise PermissionError(0, "it belongs to another user")
            if shutil.disk_usage(self._folder).free < _FREE_BYTES_LEFT:
                raise OSError(0, "its disk is nearly full")
            # This file is the lock, and holds the number of bytes in use.
            with open(self._folder / "ledger", "a+") as usage_file:
                fcntl.flock(usage_file, fcntl.LOCK_EX)
                self._reserve(usage_file, size)
                # The lock is held, so one name serves every writer, and a kill leaves at most one such file.
                (self._folder / "partial").write_bytes(content)
                os.replace(self._folder / "partial", self._folder / (name + _SUFFIX))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Not caching rows in %s: %s. %s moves it.", self._folder, error.strerror, FOLDER_VARIABLE
                )

    def _reserve(self, usage_file: IO[str], size: int) -> None:
        """Adds `size` to the bytes in use. That precedes the write, so a kill can only overstate them."""
        usage_file.seek(0)
        recorded = usage_file.read()
        used = int(recorded) if recorded.isdecimal() else self.limit
        if used + size > self.limit:
            used = self._evict_down_to(int(self.limit * _SHARE_AFTER_EVICTION) - size)
        usage_file.truncate(0)
        usage_file.write(str(used + size))
        usage_file.flush()

    def _evict_down_to(self, target: int) -> int:
        """Deletes the least recently used files, and returns the bytes that are still in use."""
        files = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used
