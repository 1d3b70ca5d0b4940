"""Files that a command writes outside the root, where it may replace only its own earlier output."""

import hashlib
from collections.abc import Callable

from duo_scale.errors import UserError
from duo_scale.storage.store import Store

# This is enough to recognise any of our files by, and the user's file may be of any size.
_START_BYTES = 2**20


def require_replaceable(folder: Store, name: str, what: str, is_own: Callable[[bytes], bool]) -> None:
    """Refuses a name that is taken, unless `is_own` recognises the start of the file as `what`."""
    if not folder.exists(name):
        return
    # Reading a device or a pipe might never end.
    is_regular = folder.local_path is None or (folder.local_path / name).is_file()
    if not (is_regular and is_own(folder.read(name, (0, _START_BYTES)))):
        raise UserError(f"{folder.url_of(name)} exists and is not {what}; choose another --out")


def with_checksum(content: bytes, before: bytes, after: bytes) -> bytes:
    """Appends the content's SHA-256, in a comment that `before` opens and `after` closes."""
    return content + before + hashlib.sha256(content).hexdigest().encode() + after


def is_unedited(content: bytes, before: bytes, after: bytes) -> bool:
    """Says whether the content is just as `with_checksum` returned it."""
    return content == with_checksum(content.partition(before)[0], before, after)
