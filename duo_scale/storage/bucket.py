"""A store in an fsspec file system, which retries through an outage. S3, GCS and Azure build on it."""

import contextlib
import copy
import ssl
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any, ClassVar, Self, TypeVar

import aiohttp
import fsspec

from duo_scale.config.environment import redact
from duo_scale.errors import (
    CredentialsError,
    DuoScaleError,
    StoreError,
    StoreOutageError,
    StoreRefusedError,
    UserError,
    first_line,
)
from duo_scale.storage.retries import TRANSIENT_STATUSES, retry_through_outage
from duo_scale.storage.store import Store

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 3
# Enough for an instance's credential service to answer. Missing keys must not hold GPUs for long.
CREDENTIALS_SECONDS = 60
UNAUTHORIZED = 401
FORBIDDEN = 403
_PRECONDITION_FAILED = 412
_RANGE_NOT_SATISFIABLE = 416
_RACES = 4
_RACERS = 8


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and those that it replaced, as each client wraps the errors of the one below."""
    while error is not None:
        yield error
        error = error.__cause__


class BucketStore(Store):
    """The objects under one prefix of a bucket."""

    # What to look at if the server does not answer, if it refuses the keys, and if they will expire.
    ENDPOINT_ADVICE: ClassVar[str] = "check the network"
    CREDENTIALS_ADVICE: ClassVar[str] = "check the credentials that fsspec has for it"
    RENEWAL_ADVICE: ClassVar[str] = "use credentials that renew themselves"
    # What to do about a server that lets a name be created twice.
    CONDITION_ADVICE: ClassVar[str] = "use a folder, or a bucket of AWS, Google or Azure"
    BROKEN_CONNECTION: ClassVar[tuple[type[Exception], ...]] = (
        aiohttp.ClientConnectionError,
        aiohttp.ClientPayloadError,
        ConnectionError,
        TimeoutError,
    )
    # Whether the client is known to have the server decide a create. Any other must show it in races.
    SENDS_CONDITION: ClassVar[bool] = False

    def __init__(self, filesystem: Any, url: str) -> None:
        self._fs = filesystem
        self._path = filesystem._strip_protocol(url).rstrip("/")
        self.url = url

    @classmethod
    def connect(cls, url: str) -> Self:
        """Opens the store at SCHEME://BUCKET/PREFIX."""
        try:
            return cls(cls._filesystem(url), url)
        except DuoScaleError:
            raise
        # Each file system has exceptions of its own.
        except Exception as error:
            cause = redact(first_line(error))
            raise UserError(f"cannot open {url}: {cause}; {cls.CREDENTIALS_ADVICE}") from None

    @classmethod
    def _filesystem(cls, url: str) -> Any:
        # Other processes write here too, so no listing may be remembered.
        return fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)[0]

    def child(self, name: str) -> Self:
        child = copy.copy(self)
        child._path = self._key(name)
        child.url = self._url(name)
        return child

    def _key(self, name: str) -> str:
        return f"{self._path}/{name}".rstrip("/")

    def _url(self, name: str) -> str:
        return self.url_of(name).rstrip("/")

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        start, end = span or (None, None)

        def get() -> bytes:
            try:
                return self._get(self._key(name), start, end)
            except Exception as error:
                if self._status(error) == _RANGE_NOT_SATISFIABLE:
                    return b""
                raise

        return self._call("read", name, get)

    def write(self, name: str, content: bytes) -> None:
        self._call("write", name, lambda: self._put(self._key(name), content, "overwrite"))

    def create(self, name: str, content: bytes) -> bool:
        attempts = 0

        def put() -> bool:
            nonlocal attempts
            attempts += 1
            try:
                self._put(self._key(name), content, "create")
            except Exception as error:
                if self._is_taken(error):
                    return False
                raise
            return True

        # An earlier attempt may have succeeded and lost only its answer.
        return self._call("write", name, put) or (attempts > 1 and self.read(name) == content)

    def exists(self, name: str) -> bool:
        try:
            self.read(name, (0, 1))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str) -> list[str]:
        key = self._key(folder)
        try:
            paths = self._call("list", folder, lambda: self._paths_in(key))
        except FileNotFoundError:
            return []
        names = {path[len(key) :].strip("/") for path in paths}
        return sorted(name for name in names if name and not name.startswith("."))

    def size(self, folder: str) -> int:
        return sum(self._call("list", folder, lambda: self._sizes_under(self._key(folder))).values())

    def delete(self, name: str) -> None:
        keys = self._call("list", name, lambda: self._sizes_under(self._key(name)))
        # Where a folder is an object too, it can go only after what is in it.
        for key in sorted(keys, reverse=True):
            with contextlib.suppress(FileNotFoundError):
                self._call("delete", name, lambda key=key: self._fs.rm_file(key))  # type: ignore[misc]

    def check(self, writable: bool = False) -> None:
        try:
            self._call("reach", "", self._reach, FIRST_CONTACT_SECONDS)
        except StoreRefusedError as error:
            raise UserError(str(error)) from None
        except StoreError as error:
            raise UserError(f"{error}; {self.ENDPOINT_ADVICE}") from None
        if not writable:
            return
        probe = f".{uuid.uuid4().hex}.probe"
        if self.SENDS_CONDITION:
            is_exclusive = self.create(probe, b"first") and not self.create(probe, b"second")
        else:
            try:
                is_exclusive = all(self._has_one_winner(f"{probe}/{race}") for race in range(_RACES))
            # Such a store needs folders to be made first, and is no bucket.
            except FileNotFoundError:
                is_exclusive = False
        self.delete(probe)
        if not is_exclusive:
            raise UserError(
                f"{self.url} ignores conditional writes, which commit checkpoints; {self.CONDITION_ADVICE}"
            )

    def _has_one_winner(self, name: str) -> bool:
        """Has threads create one name at once. A client that looks first and then writes lets several win."""
        start = Barrier(_RACERS)

        def race(racer: int) -> bool:
            start.wait()
            return self.create(name, bytes([racer]))

        with ThreadPoolExecutor(_RACERS) as racers:
            won = [*racers.map(race, range(_RACERS))]
        return sum(won) == 1 and self.read(name) == bytes([won.index(True)])

    def has_expiring_keys(self) -> bool:
        """Says whether the keys in use are known to be temporary ones that nothing renews."""
        return False

    def keeps_deleted_objects(self) -> bool:
        """Says whether the bucket is known to keep what is deleted here for ever."""
        return False

    # The methods from here to `_call` make one attempt, and raise the client's own errors.

    def _get(self, key: str, start: int | None, end: int | None) -> bytes:
        return self._fs.cat_file(key, start=start, end=end)

    def _put(self, key: str, content: bytes, mode: str) -> None:
        self._fs.pipe_file(key, content, mode=mode)

    def _paths_in(self, key: str) -> Any:
        """Returns the paths of the objects and folders directly in a folder."""
        return self._fs.ls(f"{key}/", detail=False)

    def _sizes_under(self, key: str) -> dict[str, int]:
        """Returns the size of the object, or of each object under the folder, by its path."""
        return {path: info["size"] for path, info in self._fs.find(key, detail=True).items()}

    def _reach(self) -> None:
        """Makes a small request that fails if the server, the bucket or the keys are wrong."""
        with contextlib.suppress(FileNotFoundError):
            self._fs.info(self._path)

    def _renew_keys(self) -> None:
        """Looks for the keys again, if the client does not do so itself."""

    def _status(self, error: BaseException) -> int:
        """Returns the HTTP status behind a client's error, or 0 if there is none."""
        if isinstance(error, aiohttp.ClientResponseError):
            return error.status
        return FORBIDDEN if isinstance(error, PermissionError) else 0

    def _is_taken(self, error: BaseException) -> bool:
        """Says whether a create failed because the name exists."""
        return isinstance(error, FileExistsError) or self._status(error) == _PRECONDITION_FAILED

    def _call(self, verb: str, name: str, action: Callable[[], T], patience: float | None = None) -> T:
        """Runs a request, retries it while that may help, and turns its failure into one of our errors."""
        url = self._url(name)
        unauthorized_since = None

        def request() -> T:
            if unauthorized_since is not None:
                self._renew_keys()
            return action()

        def is_retryable(error: Exception) -> bool:
            nonlocal unauthorized_since
            if self._is_outage(error):
                return True
            if self._status(error) != UNAUTHORIZED:
                return False
            unauthorized_since = unauthorized_since or time.monotonic()
            return time.monotonic() - unauthorized_since < CREDENTIALS_SECONDS

        try:
            return retry_through_outage(request, is_retryable, f"{verb} {url}", patience)
        except StoreOutageError as outage:
            if isinstance(outage.__cause__, Exception) and not self._is_outage(outage.__cause__):
                raise self._explain(verb, url, outage.__cause__) from None
            raise
        except DuoScaleError:
            raise
        except Exception as error:
            raise self._explain(verb, url, error) from None

    def _is_outage(self, error: Exception) -> bool:
        if isinstance(error, FileNotFoundError) or _is_untrusted(error):
            return False
        is_broken = any(isinstance(cause, self.BROKEN_CONNECTION) for cause in causes(error))
        return is_broken or self._status(error) in TRANSIENT_STATUSES

    def _explain(self, verb: str, url: str, error: Exception) -> Exception:
        """Returns the error to raise for a request that has failed for good."""
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(url)
        status = self._status(error)
        cause = redact(first_line(error))
        if _is_untrusted(error):
            return StoreRefusedError(f"cannot {verb} {url}: the server's certificate is not trusted")
        if status in (UNAUTHORIZED, FORBIDDEN):
            return CredentialsError(f"not allowed to {verb} {url} ({cause}); {self.CREDENTIALS_ADVICE}")
        if status:
            return StoreRefusedError(f"cannot {verb} {url}: the server refused (HTTP {status}): {cause}")
        return StoreError(f"cannot {verb} {url}: {cause}")


def _is_untrusted(error: BaseException) -> bool:
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes(error))
