"""Retrying downloads after transient failures, and explaining permanent ones."""

import errno
import logging
import os
import re
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from duo_scale.errors import DownloadError, DuoScaleError, first_line
from duo_scale.storage.retries import retry

log = logging.getLogger(__name__)

T = TypeVar("T")

# The seconds between attempts. Together they outlast the five minutes over which the hub counts requests.
PAUSES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)
_UNREACHABLE = "the server cannot be reached"
# A machine without a network should hear of it soon.
_UNREACHABLE_RETRIES = 2
# Errors are recognised by their class's name, since httpx, requests and aiohttp share no base class, and
# which of them the hub's client uses depends on its version.
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "NewConnectionError"}
_BROKEN_CONNECTION = {
    "NetworkError", "RemoteProtocolError", "TimeoutException", "ChunkedEncodingError", "Timeout",
    "ClientConnectionError", "ClientPayloadError", "ConnectionResetError", "TimeoutError",
}  # fmt: skip
# These are recognised by their wording, since Arrow, Xet and `datasets` drop the error number.
_FULL_DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "Not enough disk space")
_UNWRITABLE = (*_FULL_DISK, os.strerror(errno.EACCES), os.strerror(errno.EROFS))
_XET_REFUSED = "Xet, the hub's storage, refuses the download"
# As in "HTTP status client error (403 Forbidden)". A time-out and a rate limit are no refusals.
_XET_REFUSAL = re.compile(r"client error \(4(?!08|29)[0-9]{2}")


def download(what: str, fetch: Callable[[], T]) -> T:
    """Calls `fetch`, and again after a rate limit, a server's error or a broken connection."""
    retries = 0

    def pause_after(error: Exception) -> float | None:
        nonlocal retries
        if isinstance(error, DuoScaleError):
            return None
        failures = (_transient_failure(cause) for cause in _causes(error))
        failure = next(filter(None, failures), None)
        if failure is None:
            return None
        is_likely_to_last = failure.startswith((_UNREACHABLE, _XET_REFUSED))
        most_retries = _UNREACHABLE_RETRIES if is_likely_to_last else len(PAUSES)
        if retries >= most_retries:
            advice = "Run the command again once that has passed"
            if any(map(_is_from_xet, _causes(error))):
                advice += ", or set HF_HUB_DISABLE_XET=1 to download without Xet"
            raise DownloadError(
                f"{what} cannot be fetched: {failure}. It was tried {retries + 1} times. {advice}."
            ) from error
        pause = PAUSES[retries]
        retries += 1
        log.warning("Fetching %s: %s. Trying again in %d s.", what, failure, pause)
        return pause

    return retry(fetch, pause_after)


def download_from_hub(what: str, fetch: Callable[[], T], *caches: str | Path) -> T:
    """Downloads into the hub's cache and any other `caches`, and explains a full disk."""
    try:
        return download(what, fetch)
    except Exception as error:
        if not any(words in str(cause) for cause in _causes(error) for words in _FULL_DISK):
            raise
        from huggingface_hub.constants import HF_HUB_CACHE

        free, cache = min((_free_bytes(Path(path)), str(path)) for path in (HF_HUB_CACHE, *caches))
        raise DownloadError(
            f"{what} does not fit on the disk that holds {cache}, which has {free / 1e9:.1f} GB free. "
            "Make room there, or set HF_HOME to a folder on a larger disk."
        ) from error


def download_pretrained(model: str, files: Sequence[str], load: Callable[[], T]) -> T:
    """Fetches `files` and then calls `load`, as transformers takes a failed download for a missing file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    remote_files = () if os.path.exists(model) else files
    for name in remote_files:
        try:
            if try_to_load_from_cache(model, name) is None:
                download_from_hub(model, partial(hf_hub_download, model, name))
        except DownloadError:
            raise
        except Exception:  # A wrong name, or a file that the model does without: `load` tells which.
            continue
    return download_from_hub(model, load)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and those behind it, even where a library hid them with `from None`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _transient_failure(error: BaseException) -> str | None:
    """Describes the error if another attempt may succeed, and otherwise returns None."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    if status == 429:
        return "the server is limiting the rate of requests (HTTP 429)"
    if status in (408, 500, 502, 503, 504):
        return f"the server is failing (HTTP {status})"
    if _is_from_xet(error):
        return _xet_failure(error)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    # `datasets` keeps nothing of the cause but its name.
    is_hub_down = str(error).startswith("Couldn't reach") and "offline" not in str(error).lower()
    if is_hub_down or kinds & _NO_CONNECTION:
        return f"{_UNREACHABLE} ({first_line(error)})"
    if kinds & _BROKEN_CONNECTION:
        return f"the connection broke ({first_line(error)})"
    return None


def _is_from_xet(error: BaseException) -> bool:
    """Says whether the error was raised during a download through Xet.

    Xet's errors have no type of their own, and their wording changes from one version to the next.
    """
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, RuntimeError | ConnectionError) and "xet_get" in functions


def _xet_failure(error: BaseException) -> str | None:
    """Describes an error of Xet's, or returns None if the local disk is at fault.

    The hub has just offered the file, so even a refusal may be only a token that has expired.
    """
    if any(words in str(error) for words in _UNWRITABLE):
        return None
    # The query of a URL holds its signature.
    cause = re.sub(r"\?[^\s)]+", "", first_line(error))
    if _XET_REFUSAL.search(cause):
        return f"{_XET_REFUSED} ({cause})"
    return f"Xet, the hub's storage, is failing ({cause})"


def _free_bytes(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free
