"""The loop that retries a failed call, and the policy by which requests to a store wait out an outage."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from duo_scale.config.environment import PATIENCE_VARIABLE, redact, store_patience
from duo_scale.errors import StoreOutageError

log = logging.getLogger(__name__)
T = TypeVar("T")

TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 20
# When each request that is still unanswered began.
_open_requests: dict[object, float] = {}


def retry(action: Callable[[], T], pause_after: Callable[[Exception], float | None]) -> T:
    """Calls `action` until it succeeds, and returns its result.

    After each failure, `pause_after` returns the seconds to wait, or None to let the error through. It may
    also raise an error of its own.
    """
    while True:
        try:
            return action()
        except Exception as error:
            pause = pause_after(error)
            if pause is None:
                raise
        time.sleep(pause)


def longest_wait() -> float:
    """Returns the seconds for which this process's oldest open request has gone unanswered."""
    now = time.monotonic()
    return now - min(_open_requests.copy().values(), default=now)


def retry_through_outage(
    request: Callable[[], T],
    is_transient: Callable[[Exception], bool],
    purpose: str,
    patience: float | None = None,
) -> T:
    """Repeats a request, with back-off, until it gets an answer or `patience` seconds have passed."""
    started = time.monotonic()
    backoff = _FIRST_PAUSE_SECONDS

    def pause_after(error: Exception) -> float | None:
        nonlocal backoff
        if not is_transient(error):
            return None
        waited = time.monotonic() - started
        if waited >= (patience or store_patience()):
            limit = "" if patience else f" ({PATIENCE_VARIABLE})"
            # A client may quote its request's URL, which holds Azure's SAS token.
            message = f"cannot {purpose} after trying for {waited:.0f} s{limit}: {redact(str(error))}"
            raise StoreOutageError(message) from error
        if backoff > 1 and not patience:
            log.warning("The store is not answering; retrying.")
        pause = backoff * random.uniform(0.5, 1)
        backoff = min(2 * backoff, _LONGEST_PAUSE_SECONDS)
        return pause

    key = object()
    _open_requests[key] = started
    try:
        return retry(request, pause_after)
    finally:
        del _open_requests[key]
